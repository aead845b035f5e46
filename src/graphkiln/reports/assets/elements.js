// Small builders. Strings become text nodes, never markup.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const heading = (text) => element("h2", {}, text);
const hint = (text) => element("p", { className: "hint" }, text);
const measuredAt = (report) => (report.measured_at ? [hint(`At ${report.measured_at}`)] : []);
const whole = (n) => n.toLocaleString("en");
const fixed = (digits) => (n) => (n ? n.toFixed(digits) : "");
const percent = (n) => `${(100 * n).toFixed(1)}%`;
const milliseconds = (seconds) => (1000 * seconds).toFixed(3);

function scaled(n, base, units) {
  const power = Math.min(Math.floor(Math.log(Math.max(n, 1)) / Math.log(base)), units.length - 1);
  return `${+(n / base ** power).toPrecision(3)}${units[power]}`;
}
const bytes = (n) => scaled(n, 1024, [" B", " KiB", " MiB", " GiB"]);
const count = (n) => scaled(n, 1000, ["", " k", " M", " G", " T"]);

function colour(name, lightness) {
  let hash = 7;
  for (const letter of name) hash = (hash * 31 + letter.codePointAt(0)) % 360;
  return `hsl(${hash} 55% ${lightness}%)`;
}

function figures(entries) {
  const shown = entries.map(([label, value]) => element("div", {}, element("b", {}, value), label));
  return element("div", { className: "figures" }, ...shown);
}

// A column is a title, a key and, for numbers, a format. Long tables get a filter and grow on demand.
function table(rows, columns, limit = 200) {
  let sortedBy = null;
  const body = element("tbody");
  const filter = element("input", { type: "search", placeholder: "Filter", hidden: rows.length < 30 });
  const more = element("button", { className: "more" });
  const cell = (tag, text, format) => element(tag, { className: format ? "number" : "" }, text);
  const line = (row) => element("tr", {}, ...columns.map(([, key, format]) =>
    cell("td", (format ?? String)(row[key]), format)));
  const fill = () => {
    const wanted = filter.value.toLowerCase();
    const kept = rows.filter((row) =>
      columns.some(([, key]) => String(row[key]).toLowerCase().includes(wanted)));
    body.replaceChildren(...kept.slice(0, limit).map(line));
    more.hidden = kept.length <= limit;
    more.textContent = `Show more of ${whole(kept.length)}`;
  };
  const titles = columns.map(([title, key, format]) => {
    const sort = () => {
      const order = (a, b) => (format ? b[key] - a[key] : String(a[key]).localeCompare(b[key]));
      rows = sortedBy === key ? rows.toReversed() : rows.toSorted(order);
      sortedBy = key;
      fill();
    };
    return Object.assign(cell("th", title, format), { onclick: sort, title: "Sort" });
  });
  filter.oninput = fill;
  more.onclick = () => { limit *= 5; fill(); };
  fill();
  const head = element("thead", {}, element("tr", {}, ...titles));
  return element("div", {}, filter, element("table", {}, head, body), more);
}

// A canvas that fills its box. `draw(context, width, height)` is called at most once per frame.
function stage(draw) {
  const canvas = element("canvas");
  let requested = false;
  const paint = () => {
    requested = false;
    const { clientWidth: width, clientHeight: height } = canvas;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    if (width) draw(context, width, height);
  };
  const redraw = () => { requested ||= Boolean(requestAnimationFrame(paint)); };
  new ResizeObserver(redraw).observe(canvas);
  return { box: element("div", { className: "stage" }, canvas), canvas, redraw };
}

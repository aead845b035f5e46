// The memory plan: each buffer is a box, with its lifetime across and its place in the arena up.

// Colours that differ clearly go to the kernels whose results fill most of the picture.
const HUES = [210, 28, 130, 275, 52, 178, 335, 85];
const SCRATCH = "#d8d4cd", OTHER = "#8a847b";

function palette(buffers) {
  const areas = new Map();
  for (const { value, kernel, bytes, first, last } of buffers) {
    if (value) areas.set(kernel, (areas.get(kernel) ?? 0) + bytes * (last - first + 1));
  }
  const kernels = [...areas.keys()].sort((a, b) => areas.get(b) - areas.get(a));
  const colours = new Map(kernels.slice(0, HUES.length).map((k, i) => [k, `hsl(${HUES[i]} 58% 60%)`]));
  const entries = [...colours];
  if (kernels.length > HUES.length) entries.push(["other kernels", OTHER]);
  if (buffers.some((buffer) => !buffer.value)) entries.push(["workspace or temporary", SCRATCH]);
  const swatches = entries.map(([label, fill]) => {
    const swatch = element("i");
    swatch.style.background = fill;
    return element("span", {}, swatch, label);
  });
  return {
    fill: (buffer) => (buffer.value ? colours.get(buffer.kernel) ?? OTHER : SCRATCH),
    legend: element("p", { className: "legend" }, "Written by", ...swatches),
  };
}

function timeline(plan, place) {
  const buffers = plan.buffers.filter((buffer) => buffer.place === place);
  const size = (place === "arena" ? plan.arena : plan.device_arena) || 1;
  const margin = { left: 70, top: 14, bottom: 24, right: 14 };
  const range = { first: 0, steps: Math.max(plan.steps, 1) };
  const status = hint("Point at a buffer. Hold Ctrl and scroll to zoom; drag to move.");
  const { fill, legend } = palette(buffers);
  let pointed = null;
  const across = () => (canvas.clientWidth - margin.left - margin.right) / range.steps;
  const x = (step) => margin.left + (step - range.first) * across();
  const y = (offset) =>
    margin.top + (1 - offset / size) * (canvas.clientHeight - margin.top - margin.bottom);
  const { box, canvas, redraw } = stage((context, width, height) => {
    for (const buffer of buffers) {
      const left = x(buffer.first), top = y(buffer.offset + buffer.bytes);
      const span = x(buffer.last + 1) - left, tall = y(buffer.offset) - top;
      context.fillStyle = buffer === pointed ? "#24211d" : fill(buffer);
      context.fillRect(left, top, span > 3 ? span - 1 : span, Math.max(tall - 1, 1));
    }
    context.clearRect(0, 0, margin.left, height);
    Object.assign(context, { fillStyle: "#6b655d", font: "11px system-ui", textAlign: "right" });
    for (let tick = 0; tick <= 4; tick++) {
      context.fillText(bytes((size * tick) / 4), margin.left - 6, y((size * tick) / 4) + 4);
      const step = Math.round(range.first + (range.steps * tick) / 4);
      context.fillText(`step ${step}`, x(step) + (tick < 4 ? 30 : 0), height - 7);
    }
    if (place !== "arena") return;
    context.fillStyle = "#b4451a";
    context.fillRect(margin.left, y(plan.lower_bound), width, 1);
    context.fillText("lower bound", width - margin.right, y(plan.lower_bound) - 3);
  });
  const move = (first) => {
    range.first = Math.min(Math.max(first, 0), Math.max(plan.steps - range.steps, 0));
    redraw();
  };
  canvas.onwheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const offset = event.offsetX - margin.left, step = range.first + offset / across();
    range.steps = Math.max(Math.min(range.steps * 2 ** (event.deltaY / 300), plan.steps), 4);
    move(step - offset / across());
  };
  canvas.onpointermove = ({ offsetX, offsetY, buttons, movementX }) => {
    pointed = buffers.find((b) => x(b.first) <= offsetX && offsetX < x(b.last + 1)
      && y(b.offset + b.bytes) - 1 <= offsetY && offsetY <= y(b.offset) + 1);
    if (pointed) {
      status.textContent = `${pointed.value || "Workspace"}: ${bytes(pointed.bytes)} at `
        + `${whole(pointed.offset)}, steps ${pointed.first}–${pointed.last}, from ${pointed.node}`;
    }
    move(range.first - (buttons ? movementX / across() : 0));
  };
  box.classList.add("timeline");
  return [legend, box, status];
}

function memoryView(report) {
  const { memory } = report;
  const shown = element("div");
  const options = memory.stages.map((plan, index) =>
    element("option", {}, `Stage ${index + 1}: ${plan.steps} steps, ${bytes(plan.arena)}`));
  const choice = element("select", { hidden: options.length < 2 }, ...options);
  choice.onchange = () => {
    const plan = memory.stages[choice.selectedIndex];
    shown.replaceChildren(
      heading("The arena over time"),
      hint("Each box is a buffer: as wide as the steps that need it, and as tall as its bytes. "
        + "The lower bound is the most that is live at one step."),
      ...timeline(plan, "arena"),
      ...(plan.device_arena ? [heading("On the device"), ...timeline(plan, "device")] : []),
      heading("Buffers"),
      table(plan.buffers, [["Value", "value"], ["Kernel", "kernel"], ["Place", "place"],
        ["Bytes", "bytes", whole], ["Offset", "offset", whole], ["First step", "first", whole],
        ["Last step", "last", whole]]));
  };
  const arenas = memory.stages.map((plan) => plan.arena + plan.device_arena);
  choice.selectedIndex = arenas.reduce((best, size, i) => (size > arenas[best] ? i : best), 0);
  if (options.length) choice.onchange();
  const totals = figures([["arena", bytes(memory.arena)], ["lower bound", bytes(memory.lower_bound)],
    ["without padding", bytes(memory.unpadded_lower_bound)]]);
  return element("section", { className: "text" }, totals, ...measuredAt(report), choice, shown);
}

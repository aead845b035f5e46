// A graph in layers, on a canvas that draws only what is in view.

const BOX = { width: 236, height: 36, across: 252, down: 60 };

// Nodes come in running order. Each sits just above its first reader, and near what it feeds.
function layOut(nodes) {
  for (const node of nodes) {
    node.sources = node.from.map((index) => nodes[index]);
    node.readers = [];
    node.layer = node.sources.reduce((layer, source) => Math.max(layer, source.layer + 1), 0);
    for (const source of node.sources) source.readers.push(node);
  }
  const layers = [];
  for (const node of nodes.toReversed()) {
    node.depth = node.layer;
    if (node.readers.length) {
      node.layer = node.readers.reduce((layer, next) => Math.min(layer, next.layer - 1), Infinity);
    }
    (layers[node.layer] ??= []).push(node);
  }
  for (const layer of layers.toReversed()) {
    for (const node of layer) {
      const near = node.readers.filter((reader) => reader.layer === node.layer + 1);
      node.x = near.reduce((sum, reader) => sum + reader.x, 0) / (near.length || 1);
      node.y = node.layer * BOX.down;
    }
    // The node at the end of the longest path is the trunk, which stays in the middle.
    layer.sort((a, b) => a.x - b.x || b.depth - a.depth);
    const trunk = layer.reduce((best, node) => (node.depth > best.depth ? node : best));
    layer.forEach((node, i) => { if (i) node.x = Math.max(node.x, layer[i - 1].x + BOX.across); });
    const shift = trunk.x;
    for (const node of layer) node.x -= shift;
  }
}

function traceEdge(context, source, reader) {
  const top = source.y + BOX.height / 2, bottom = reader.y - BOX.height / 2;
  const span = reader.layer - source.layer;
  // An edge that skips layers bows out, to pass beside the nodes between.
  const bow = span > 1 && Math.abs(source.x - reader.x) < BOX.width ? -Math.min(200 + 8 * span, 340) : 0;
  const bend = Math.min((bottom - top) / 2, BOX.down);
  context.moveTo(source.x, top);
  context.bezierCurveTo(source.x + bow, top + bend, reader.x + bow, bottom - bend, reader.x, bottom);
}

function drawNode(context, node, isSelected, withText) {
  const isEnd = node.type === "input" || node.type === "output";
  context.beginPath();
  context.roundRect(node.x - BOX.width / 2, node.y - BOX.height / 2, BOX.width, BOX.height, isEnd ? 18 : 5);
  context.fillStyle = isEnd ? "#eeebe6" : colour(node.type, withText ? 90 : 65);
  context.fill();
  if (!withText && !isSelected) return;
  context.lineWidth = isSelected ? 3 : 1;
  context.strokeStyle = isSelected ? "#b4451a" : "#0003";
  context.stroke();
  context.fillStyle = "#24211d";
  context.font = "600 12px system-ui";
  const title = node.computes ?? node.name;
  const short = title.length > 42 ? `${title.slice(0, 41)}…` : title;
  context.fillText(short, node.x, node.y - 3, BOX.width - 12);
  context.font = "10px system-ui";
  context.fillText(node.shape, node.x, node.y + 11, BOX.width - 12);
}

function graphPane(title, nodes, onSelect) {
  layOut(nodes);
  const view = { x: 0, y: 0, zoom: 1 };  // the point in the middle
  let selected = null;
  const { box, canvas, redraw } = stage((context, width, height) => {
    view.y ||= height / 2 - BOX.down;
    context.translate(width / 2, height / 2);
    context.scale(view.zoom, view.zoom);
    context.translate(-view.x, -view.y);
    context.textAlign = "center";
    const reach = height / 2 / view.zoom + BOX.down;
    const isVisible = (node) => Math.abs(node.y - view.y) < reach;
    const visible = nodes.filter(isVisible);
    const strokeEdges = (ends, style, lineWidth) => {
      Object.assign(context, { strokeStyle: style, lineWidth });
      const stroke = (source, reader) => {
        context.beginPath();
        traceEdge(context, source, reader);
        context.stroke();
      };
      for (const node of ends) {
        for (const source of node.sources) stroke(source, node);
        for (const next of node.readers) if (node === selected || !isVisible(next)) stroke(node, next);
      }
    };
    strokeEdges(visible, "#b9b3aa", 1);
    if (selected) strokeEdges([selected], "#b4451a", 2);
    for (const node of visible) drawNode(context, node, node === selected, view.zoom > 0.4);
  });
  const show = (node, recentre = true) => {
    selected = node;
    if (node && recentre) Object.assign(view, { x: node.x, y: node.y || 1 });
    redraw();
  };
  const pointed = (event) => ({
    x: view.x + (event.offsetX - canvas.clientWidth / 2) / view.zoom,
    y: view.y + (event.offsetY - canvas.clientHeight / 2) / view.zoom,
  });
  const pan = (x, y) => { view.x += x / view.zoom; view.y += y / view.zoom; redraw(); };
  canvas.onwheel = (event) => {
    event.preventDefault();
    if (!event.ctrlKey && !event.metaKey) return pan(event.deltaX, event.deltaY);
    const before = pointed(event);
    view.zoom = Math.min(Math.max(view.zoom * 2 ** (-event.deltaY / 300), 0.03), 3);
    const after = pointed(event);
    pan((before.x - after.x) * view.zoom, (before.y - after.y) * view.zoom);
  };
  let dragged = 0;
  canvas.onpointerdown = (event) => { dragged = 0; canvas.setPointerCapture(event.pointerId); };
  canvas.onpointermove = (event) => {
    if (!event.buttons) return;
    dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
    pan(-event.movementX, -event.movementY);
  };
  canvas.onclick = (event) => {
    const { x, y } = pointed(event);
    const hit = nodes.find((n) => Math.abs(n.x - x) < BOX.width / 2 && Math.abs(n.y - y) < BOX.height / 2);
    if (hit && dragged < 5) { show(hit, false); onSelect(hit); }
  };
  const search = element("input", { type: "search", placeholder: "Find a node; Enter for the next" });
  const tally = element("span");
  search.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    const wanted = search.value.toLowerCase();
    const found = nodes.filter((n) =>
      `${n.computes ?? n.type} ${n.name} ${n.outputs}`.toLowerCase().includes(wanted));
    const index = (found.indexOf(selected) + 1) % found.length;
    tally.textContent = found.length ? `${index + 1} of ${found.length}` : "none";
    if (found.length) { show(found[index]); onSelect(found[index]); }
  };
  const bar = element("div", { className: "bar" }, element("b", {}, title), search, tally);
  return { box: element("div", { className: "pane" }, bar, box), nodes, show };
}

// A node that was fused away has no twin, so the nearest one after it that has stands in.
function counterpart(node, others) {
  const byName = new Map(others.map((other) => [other.name, other]));
  for (; node; node = node.readers[0]) if (byName.has(node.name)) return byName.get(node.name);
  return null;
}

function graphView(report) {
  const details = element("aside", {}, heading("Nothing is selected"),
    hint("Click a node to see it on both sides. Drag or scroll to move; hold Ctrl and scroll to zoom."));
  const part = (title, lines) =>
    (lines.length ? [heading(title), ...lines.map((line) => element("p", {}, line))] : []);
  const panes = ["before", "after"].map((side, index) =>
    graphPane(index ? "Optimized" : "Imported", report.graphs[side], (node) => {
      const other = panes[1 - index];
      other.show(counterpart(node, other.nodes));
      const steps = (report.profile?.nodes ?? []).filter((step) => step.node === node.name);
      details.replaceChildren(
        ...part(node.computes ?? node.type, [node.name]),
        ...part("Made by the rule", node.rule ? [node.rule] : []),
        ...part("Time", steps.map((step) => `${step.kernel}: ${milliseconds(step.seconds)} ms`)),
        ...part("Inputs", node.inputs),
        ...part("Outputs", node.outputs),
        ...part("Attributes", Object.entries(node.attributes ?? {}).map((pair) => pair.join(" = "))));
    }));
  return element("section", {}, ...panes.map((pane) => pane.box), details);
}

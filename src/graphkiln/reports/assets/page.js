// The overview, the profile, and the tabs. A tab is built when it is first opened.

function overview(report) {
  const shapeText = (shape) => (shape ? `[${shape.map((size) => size ?? "?").join(", ")}]` : "");
  const values = (rows) => table(rows.map((row) => ({ ...row, shape: shapeText(row.shape) })),
    [["Name", "name"], ["Type", "type"], ["Shape", "shape"]]);
  const before = new Map(Object.entries(report.before.operators));
  const after = new Map(Object.entries(report.after?.operators ?? {}));
  const operators = [...new Set([...before.keys(), ...after.keys()])].sort()
    .map((type) => ({ type, before: before.get(type) ?? 0, after: after.get(type) ?? 0 }));
  const totals = [["nodes", whole(report.before.nodes)], ["parameters", count(report.before.parameters)]];
  if (report.after) totals.push(["nodes when optimized", whole(report.after.nodes)]);
  if (report.flops !== null) totals.push(["FLOPs", count(report.flops)]);
  const unsupported = report.unsupported.length
    ? [heading(`Cannot run on ${report.device}`),
      table(report.unsupported, [["Node", "node"], ["Reason", "reason"]])]
    : [];
  return element("section", { className: "text" },
    figures(totals), ...report.notes.map(hint), ...unsupported,
    heading("Inputs"), values(report.inputs), heading("Outputs"), values(report.outputs),
    heading("Operators"),
    table(operators, [["Operator", "type"], ["In the file", "before", whole],
      ...(report.after ? [["Optimized", "after", whole]] : [])]));
}

function profileView({ profile }) {
  const rates = [["Kernel", "kernel"], ["Calls", "calls", whole], ["ms", "seconds", milliseconds],
    ["Share", "share", percent], ["GFLOP/s", "gflops", fixed(1)], ["GB/s", "gbytes", fixed(1)],
    ["Of peak", "of_peak", percent]];
  return element("section", { className: "text" },
    figures([["ms in steps", milliseconds(profile.seconds)], ["threads", whole(profile.threads)],
      ["peak GFLOP/s", fixed(0)(profile.peak.gflops)], ["peak GB/s", fixed(1)(profile.peak.gbytes)]]),
    heading("Kernels"), table(profile.kernels, rates),
    heading("Nodes"),
    table(profile.nodes.toSorted((a, b) => b.seconds - a.seconds), [["Node", "node"], ...rates]));
}

const report = JSON.parse(document.getElementById("report").textContent);
document.title = document.querySelector("h1").textContent = report.model;
const tabs = [["Overview", overview, true], ["Graph", graphView, report.graphs],
  ["Memory", memoryView, report.memory], ["Profile", profileView, report.profile]]
  .filter(([, , data]) => data)
  .map(([title, build]) => ({ build, button: element("button", {}, title) }));
for (const tab of tabs) {
  tab.button.onclick = () => {
    tab.section ??= document.querySelector("main").appendChild(tab.build(report));
    for (const other of tabs) {
      other.button.ariaCurrent = other === tab;
      if (other.section) other.section.hidden = other !== tab;
    }
  };
  document.querySelector("nav").append(tab.button);
}
tabs[0].button.click();

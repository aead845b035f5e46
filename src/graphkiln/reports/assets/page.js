// The overview, the profile, and the tabs. A tab is built when it is first opened.

function overview(report) {
  const values = (rows) => table(rows, [["Name", 0], ["Type", 1], ["Shape", 2]]);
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
    figures(totals), ...measuredAt(report), ...report.notes.map(hint), ...unsupported,
    heading("Inputs"), values(report.inputs), heading("Outputs"), values(report.outputs),
    heading("Operators"),
    table(operators, [["Operator", "type"], ["In the file", "before", whole],
      ...(report.after ? [["Optimized", "after", whole]] : [])]));
}

function profileView(report) {
  const { profile } = report;
  const ofPeak = (share) => (share === null ? "in cache" : `${(100 * share).toFixed(0)}%`);
  const rates = [["Kernel", "kernel"], ["Steps", "calls", whole], ["ms", "seconds", milliseconds],
    ["Share", "share", percent], ["GFLOP/s", "gflops", fixed(1)], ["GB/s", "gbytes", fixed(1)],
    ["Of peak", "of_peak", ofPeak]];
  const rate = (amount) => (amount / (profile.seconds || Infinity) / 1e9).toFixed(1);
  return element("section", { className: "text" },
    figures([["ms in steps", milliseconds(profile.seconds)], ["threads", whole(profile.threads)],
      [`GFLOP/s; the peak is ${profile.peak.gflops.toFixed(1)}`, rate(profile.flops)],
      [`GB/s; main memory's peak is ${profile.peak.gbytes.toFixed(1)}`, rate(profile.bytes)]]),
    ...measuredAt(report),
    heading("The costliest nodes"),
    table(profile.nodes.toSorted((a, b) => b.seconds - a.seconds),
      [["Node", "node"], ["Computes", "computes"], ...rates], 10),
    heading("Kernels"), table(profile.kernels, rates));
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

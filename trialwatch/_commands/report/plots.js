const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const BLUE = "#2563eb", GREY = "#9ca3af";
const LEADERS = ["#dc2626", "#ea580c", "#16a34a", "#7c3aed", "#0f766e"];

const NARROW = innerWidth < 700, TOUCH = matchMedia("(pointer: coarse)").matches;

// Plotly reads some HTML in labels.
const text = (label) => String(label).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const axis = (title, more) => ({ title: { text: text(title) }, automargin: true, zeroline: false, gridcolor: "#eee", exponentformat: "e", ...more });
const isLeader = (trial) => trial.rank !== null && trial.rank < LEADERS.length;

// A loss that exploded in one trial must not flatten all the others.
function ratio(values) {
  const sorted = values.filter((value) => value !== null).sort((a, b) => a - b);
  return sorted[0] > 0 ? sorted.at(-1) / sorted[0] : 1;
}
function scale(values, log = ratio(values) > 20) {
  const dtick = ratio(values) > 5 && ratio(values) < 3000 ? "D2" : undefined; // at 1, 2 and 5
  return log ? { type: "log", dtick, minorloglabels: "complete" } : { type: "linear" };
}

function plot(element, traces, layout) {
  const usual = { height: 300, margin: { t: 24, r: 16, b: 44, l: 60 }, showlegend: false, hovermode: "closest" };
  const config = { responsive: true, displaylogo: false, showSendToCloud: false, ...(TOUCH && { displayModeBar: false }) };
  if (TOUCH) { // so that a swipe scrolls the page
    layout = { ...layout, dragmode: false, xaxis: { ...layout.xaxis, fixedrange: true }, yaxis: { ...layout.yaxis, fixedrange: true } };
  }
  Plotly.newPlot(element, traces, { ...usual, ...layout }, config);
}

function panels(id, count) {
  byId(id).replaceChildren(...Array.from({ length: count }, () => document.createElement("div")));
  return byId(id).children;
}

function dots(xOf, yOf) {
  const size = data.trials.length > 300 ? 4 : 7;
  const groups = [
    [(trial) => trial.infeasible, { color: "#b45309", size, symbol: "x", opacity: 0.7 }],
    [(trial) => trial.pruned && !trial.infeasible, { color: GREY, size, opacity: 0.6 }],
    [(trial) => !trial.pruned && !trial.infeasible, { color: BLUE, size, opacity: 0.8 }],
    [(trial) => (data.metrics.length > 1 ? trial.rank !== null : trial.rank === 0), { color: LEADERS[0], size: 12, symbol: "star" }],
  ];
  return groups.map(([belongs, marker]) => {
    const at = [...data.trials.keys()].filter((i) => belongs(data.trials[i]) && xOf(i) !== null);
    return { x: at.map(xOf), y: at.map(yOf), text: at.map((i) => text(data.trials[i].uid)), mode: "markers", marker, hoverinfo: "text+x+y" };
  });
}
const valueOf = (objective) => (i) => data.trials[i].values[objective] ?? null;
const valueAxis = (objective) =>
  axis(data.metrics[objective], scale([...data.trials.keys()].map(valueOf(objective))));

function drawProgress() {
  const elements = panels("progress", data.metrics.length);
  data.progress.forEach((points, objective) => {
    const [x, y] = [0, 1].map((column) => points.map((point) => point[column]));
    const yaxis = axis(data.metrics[objective], scale(y));
    plot(elements[objective], [{ x, y, mode: "lines", line: { shape: "hv", color: BLUE } }], { xaxis: axis("epochs spent", { rangemode: "tozero" }), yaxis });
  });
}

function lines(trials, key, name, line, opacity = 1) {
  const trace = { x: [], y: [], text: [], name, line, opacity, mode: "lines", hoverinfo: "text+x+y" };
  for (const { uid, curves } of trials) {
    const at = [...(curves[key] ?? []).keys()].filter((i) => curves[key][i] !== null);
    if (at.length === 1) trace.mode = "lines+markers";
    trace.x.push(...at.map((i) => curves.epoch?.[i] ?? i), null);
    trace.y.push(...at.map((i) => curves[key][i]), null);
    trace.text.push(...at.map(() => text(uid)), "");
  }
  return { ...trace, marker: { size: 3, color: line.color } };
}

const valuesOf = (key) => data.trials.flatMap((trial) => trial.curves[key] ?? []);

function drawCurves() {
  const key = byId("key").value;
  const [pruned, complete] = [true, false].map((wanted) => data.trials.filter((t) => t.pruned === wanted && !t.infeasible && !isLeader(t)));
  const infeasible = data.trials.filter((trial) => trial.infeasible);
  const leaders = data.trials.filter(isLeader).sort((a, b) => b.rank - a.rank);
  const faint = (trials) => (trials.length > 200 ? { width: 0.4 } : { width: 1 });
  const traces = [
    lines(pruned, key, `pruned (${pruned.length})`, { color: GREY, ...faint(pruned) }, 0.6),
    lines(complete, key, `other complete (${complete.length})`, { color: BLUE, ...faint(complete) }, 0.45),
    ...(infeasible.length ? [lines(infeasible, key, `infeasible (${infeasible.length})`, { color: "#b45309", dash: "dot", ...faint(infeasible) }, 0.6)] : []),
    ...leaders.map((t) => lines([t], key, text(t.uid), { color: LEADERS[t.rank], width: t.rank ? 1.6 : 3 })),
  ];
  const below = NARROW && { orientation: "h", x: 0, y: -0.18, yanchor: "top" };
  const layout = { height: NARROW ? 520 : 440, showlegend: true, legend: { traceorder: "reversed", ...below } };
  plot("curves", traces, { ...layout, xaxis: axis("epoch"), yaxis: axis(key, scale(valuesOf(key), byId("log").checked)) });
}

function chooseKey() {
  byId("log").checked = scale(valuesOf(byId("key").value)).type === "log";
  drawCurves();
}

function drawParameters() {
  const objective = byId("metric").selectedIndex, elements = panels("parameters", data.parameters.length);
  data.parameters.forEach(({ name, scale, values, order: numbers }, index) => {
    const xOf = (i) => (scale === "category" && values[i] !== null ? text(values[i]) : values[i]);
    const order = scale === "category" ? (numbers ? { categoryorder: "array", categoryarray: numbers } : { categoryorder: "category ascending" }) : {};
    plot(elements[index], dots(xOf, valueOf(objective)), { xaxis: axis(name, { type: scale, minorloglabels: "none", ...order }), yaxis: valueAxis(objective) });
  });
}

function drawImportances() {
  const elements = panels("importances", data.metrics.length);
  data.importances.forEach((found, objective) => {
    if (!found) {
      const said = `These trials cannot tell what matters for ${data.metrics[objective]}: they are too few, too alike or too noisy.`;
      return elements[objective].append(Object.assign(document.createElement("p"), { textContent: said }));
    }
    const shares = Object.entries(found).sort((a, b) => a[1] - b[1]);
    const bars = { type: "bar", orientation: "h", x: shares.map((s) => s[1]), y: shares.map((s) => text(s[0])), marker: { color: BLUE } };
    const xaxis = axis(data.metrics[objective], { tickformat: ".0%", range: [0, 1] });
    plot(elements[objective], [bars], { height: 90 + 28 * shares.length, xaxis, yaxis: axis("", { type: "category", ticksuffix: " " }) });
  });
}

// A part with nothing to show is left out.
function part(name, wanted, draw) {
  if (wanted) draw();
  else byId(`${name}-part`).remove();
}

const keys = new Set(data.trials.flatMap((trial) => Object.keys(trial.curves)));
keys.delete("epoch");
byId("key").append(...[...keys].map((key) => new Option(key, key, false, key === data.metrics[0])));
byId("metric").append(...data.metrics.map((metric) => new Option(metric)));
byId("metric").hidden = data.metrics.length === 1;
byId("key").onchange = chooseKey;
byId("log").onchange = drawCurves;
byId("metric").onchange = drawParameters;
const anyValue = data.trials.some((trial) => trial.values.length);
if (data.metrics.length > 1 && anyValue) plot("front", dots(valueOf(0), valueOf(1)), { height: 380, xaxis: valueAxis(0), yaxis: valueAxis(1) });
part("progress", data.progress[0].length, drawProgress);
part("curves", keys.size, chooseKey);
part("parameters", anyValue && data.parameters.length, () => [drawParameters(), drawImportances()]);

// Draws the report's plots with Plotly. The data is the `PlotData` of plots.py.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const isMultiObjective = data.metrics.length > 1;
const trialIndices = [...data.trials.keys()];

const COMPLETE_COLOR = "#2563eb";
const PRUNED_COLOR = "#9ca3af";
const INFEASIBLE_COLOR = "#b45309";
const LEADER_COLORS = ["#dc2626", "#ea580c", "#16a34a", "#7c3aed", "#0f766e"];

// Beyond these counts, dots and lines are drawn finer, so that they do not hide each other.
const MANY_DOTS = 300;
const MANY_LINES = 200;

// An axis is logarithmic when its largest value is more than this many times its smallest.
// A loss that exploded in one trial must not flatten all the others.
const LOG_SCALE_RATIO = 20;

const IS_NARROW = innerWidth < 700;
const IS_TOUCH = matchMedia("(pointer: coarse)").matches;

// Axes and plots.

/** A label that Plotly shows as it is. Plotly reads some HTML in labels. */
function escapeLabel(label) {
  return String(label).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
}

function axis(title, options) {
  const defaults = { automargin: true, zeroline: false, gridcolor: "#eee", exponentformat: "e" };
  return { title: { text: escapeLabel(title) }, ...defaults, ...options };
}

/** The largest value over the smallest, or 1 unless all are positive. */
function rangeRatio(values) {
  const sorted = values.filter((value) => value !== null).sort((a, b) => a - b);
  return sorted[0] > 0 ? sorted.at(-1) / sorted[0] : 1;
}

const needsLogScale = (values) => rangeRatio(values) > LOG_SCALE_RATIO;

/** The options that give an axis the scale for these values. */
function scaleFor(values, isLog = needsLogScale(values)) {
  if (!isLog) return { type: "linear" };
  const ratio = rangeRatio(values);
  const dtick = ratio > 5 && ratio < 3000 ? "D2" : undefined; // over a few decades: 1, 2 and 5
  return { type: "log", dtick, minorloglabels: "complete" };
}

function plot(element, traces, ownLayout) {
  const margin = { t: 24, r: 16, b: 44, l: 60 };
  const layout = { height: 300, margin, showlegend: false, hovermode: "closest", ...ownLayout };
  const config = { responsive: true, displaylogo: false, showSendToCloud: false };
  if (IS_TOUCH) {
    // A swipe must scroll the page, and not zoom the plot.
    config.displayModeBar = false;
    layout.dragmode = false;
    layout.xaxis = { ...layout.xaxis, fixedrange: true };
    layout.yaxis = { ...layout.yaxis, fixedrange: true };
  }
  Plotly.newPlot(element, traces, layout, config);
}

/** Replaces an element's content with `count` empty panels, and returns them. */
function newPanels(id, count) {
  byId(id).replaceChildren(...Array.from({ length: count }, () => document.createElement("div")));
  return byId(id).children;
}

// Scatter plots, with a dot for each trial. Their x and y have an entry for each of `data.trials`.

const objectiveValues = (objective) => data.trials.map((trial) => trial.values[objective] ?? null);

function objectiveAxis(objective) {
  return axis(data.metrics[objective], scaleFor(objectiveValues(objective)));
}

const isWinner = (trial) => (isMultiObjective ? trial.rank !== null : trial.rank === 0);

/** A trace each for the infeasible, pruned and complete trials, and stars for the winners. */
function scatterTraces(xs, ys) {
  function trace(belongs, marker) {
    const indices = trialIndices.filter((i) => belongs(data.trials[i]) && xs[i] !== null);
    return {
      x: indices.map((i) => xs[i]),
      y: indices.map((i) => ys[i]),
      text: indices.map((i) => escapeLabel(data.trials[i].uid)),
      mode: "markers",
      marker,
      hoverinfo: "text+x+y",
    };
  }
  const size = data.trials.length > MANY_DOTS ? 4 : 7;
  return [
    trace((t) => t.infeasible, { color: INFEASIBLE_COLOR, size, symbol: "x", opacity: 0.7 }),
    trace((t) => t.pruned && !t.infeasible, { color: PRUNED_COLOR, size, opacity: 0.6 }),
    trace((t) => !t.pruned && !t.infeasible, { color: COMPLETE_COLOR, size, opacity: 0.8 }),
    trace(isWinner, { color: LEADER_COLORS[0], size: 12, symbol: "star" }),
  ];
}

/** The first two objectives, against each other. */
function drawFront() {
  const traces = scatterTraces(objectiveValues(0), objectiveValues(1));
  plot("front", traces, { height: 380, xaxis: objectiveAxis(0), yaxis: objectiveAxis(1) });
}

/** Each parameter, against the chosen objective. */
function drawParameters() {
  const objective = byId("metric").selectedIndex;
  const panels = newPanels("parameters", data.parameters.length);
  data.parameters.forEach((parameter, index) => {
    const options = { type: parameter.scale, minorloglabels: "none" };
    let xs = parameter.values;
    if (parameter.scale === "category") {
      xs = xs.map((value) => (value === null ? null : escapeLabel(value)));
      options.categoryorder = parameter.order ? "array" : "category ascending";
      if (parameter.order) options.categoryarray = parameter.order;
    }
    const layout = { xaxis: axis(parameter.name, options), yaxis: objectiveAxis(objective) };
    plot(panels[index], scatterTraces(xs, objectiveValues(objective)), layout);
  });
}

// Learning curves.

const hasOwnColor = (trial) => trial.rank !== null && trial.rank < LEADER_COLORS.length;
const loggedValues = (key) => data.trials.flatMap((trial) => trial.curves[key] ?? []);

/** One trace with the curves of all these trials. A null separates each from the next. */
function curvesTrace(trials, key, name, line, opacity = 1) {
  const trace = { x: [], y: [], text: [], name, line, opacity, mode: "lines" };
  for (const { uid, curves } of trials) {
    const values = curves[key] ?? [];
    const rows = [...values.keys()].filter((row) => values[row] !== null);
    if (rows.length === 1) trace.mode = "lines+markers"; // one point makes no line
    trace.x.push(...rows.map((row) => curves.epoch?.[row] ?? row), null);
    trace.y.push(...rows.map((row) => values[row]), null);
    trace.text.push(...rows.map(() => escapeLabel(uid)), "");
  }
  return { ...trace, hoverinfo: "text+x+y", marker: { size: 3, color: line.color } };
}

/** The curves of the chosen key: a faint trace for each kind of trial, and the leaders on top. */
function drawCurves() {
  const key = byId("key").value;
  function groupTrace(trials, name, style, opacity) {
    const width = trials.length > MANY_LINES ? 0.4 : 1;
    return curvesTrace(trials, key, `${name} (${trials.length})`, { ...style, width }, opacity);
  }

  const ordinary = data.trials.filter((trial) => !trial.infeasible && !hasOwnColor(trial));
  const pruned = ordinary.filter((trial) => trial.pruned);
  const complete = ordinary.filter((trial) => !trial.pruned);
  const infeasible = data.trials.filter((trial) => trial.infeasible);
  const traces = [
    groupTrace(pruned, "pruned", { color: PRUNED_COLOR }, 0.6),
    groupTrace(complete, "other complete", { color: COMPLETE_COLOR }, 0.45),
  ];
  if (infeasible.length) {
    traces.push(groupTrace(infeasible, "infeasible", { color: INFEASIBLE_COLOR, dash: "dot" }, 0.6));
  }
  const leadersWinnerLast = data.trials.filter(hasOwnColor).sort((a, b) => b.rank - a.rank);
  for (const leader of leadersWinnerLast) {
    const line = { color: LEADER_COLORS[leader.rank], width: leader.rank === 0 ? 3 : 1.6 };
    traces.push(curvesTrace([leader], key, escapeLabel(leader.uid), line));
  }

  const legendBelow = { orientation: "h", x: 0, y: -0.18, yanchor: "top" };
  plot("curves", traces, {
    height: IS_NARROW ? 520 : 440,
    showlegend: true,
    legend: { traceorder: "reversed", ...(IS_NARROW ? legendBelow : {}) },
    xaxis: axis("epoch"),
    yaxis: axis(key, scaleFor(loggedValues(key), byId("log").checked)),
  });
}

/** Sets the "log scale" box to suit the chosen key, and draws that key's curves. */
function showChosenKey() {
  byId("log").checked = needsLogScale(loggedValues(byId("key").value));
  drawCurves();
}

// The other plots, with a panel for each objective.

/** The best value so far, against the epochs spent. */
function drawProgress() {
  const panels = newPanels("progress", data.metrics.length);
  data.progress.forEach((points, objective) => {
    const x = points.map(([epochs]) => epochs);
    const y = points.map(([, best]) => best);
    const trace = { x, y, mode: "lines", line: { shape: "hv", color: COMPLETE_COLOR } };
    plot(panels[objective], [trace], {
      xaxis: axis("epochs spent", { rangemode: "tozero" }),
      yaxis: axis(data.metrics[objective], scaleFor(y)),
    });
  });
}

function drawImportances() {
  const panels = newPanels("importances", data.metrics.length);
  data.importances.forEach((shareOf, objective) => {
    const metric = data.metrics[objective];
    if (!shareOf) {
      const remark = document.createElement("p");
      remark.textContent =
        `These trials cannot tell what matters for ${metric}: ` +
        "they are too few, too alike or too noisy.";
      panels[objective].append(remark);
      return;
    }
    const names = Object.keys(shareOf).sort((a, b) => shareOf[a] - shareOf[b]);
    const bars = {
      type: "bar",
      orientation: "h",
      x: names.map((name) => shareOf[name]),
      y: names.map(escapeLabel),
      marker: { color: COMPLETE_COLOR },
    };
    plot(panels[objective], [bars], {
      height: 90 + 28 * names.length,
      xaxis: axis(metric, { tickformat: ".0%", range: [0, 1] }),
      yaxis: axis("", { type: "category", ticksuffix: " " }),
    });
  });
}

// The page: its controls, then each section. A section with nothing to show is removed.

const loggedKeys = new Set(data.trials.flatMap((trial) => Object.keys(trial.curves)));
loggedKeys.delete("epoch");
for (const key of loggedKeys) {
  const isSelected = key === data.metrics[0];
  byId("key").append(new Option(key, key, false, isSelected));
}
byId("metric").append(...data.metrics.map((metric) => new Option(metric)));
byId("metric").hidden = !isMultiObjective;
byId("key").onchange = showChosenKey;
byId("log").onchange = drawCurves;
byId("metric").onchange = drawParameters;

const hasValues = data.trials.some((trial) => trial.values.length > 0);
if (isMultiObjective && hasValues) drawFront();

if (data.progress[0].length > 0) drawProgress();
else byId("progress-part").remove();

if (loggedKeys.size > 0) showChosenKey();
else byId("curves-part").remove();

if (hasValues && data.parameters.length > 0) {
  drawParameters();
  drawImportances();
} else {
  byId("parameters-part").remove();
}

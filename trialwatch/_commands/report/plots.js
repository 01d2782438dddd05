// Draws the report's plots with Plotly. The data is the `PlotData` of plots.py.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const isMultiObjective = data.metrics.length > 1;
const trialIndices = [...data.trials.keys()];

const COMPLETE_COLOR = "#2563eb";
const PRUNED_COLOR = "#9ca3af";
const INFEASIBLE_COLOR = "#b45309";
const BASELINE_COLOR = "#111827";
const LEADER_COLORS = ["#dc2626", "#ea580c", "#16a34a", "#7c3aed", "#0f766e"];

// Beyond these counts, dots and lines are drawn finer, so that they do not hide each other.
const MANY_DOTS = 300;
const MANY_LINES = 200;

// An axis is logarithmic when its largest value is more than this many times its smallest.
// A loss that exploded in one trial must not flatten all the others.
const LOG_SCALE_RATIO = 20;

// The share of a panel's width for the values that its scale has no place for, and the gap after it.
const OFF_SCALE_SHARE = 0.12;
const OFF_SCALE_GAP = 0.04;

const LEGEND_ABOVE = { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" };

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
    for (const name of ["xaxis", "xaxis2", "yaxis"]) {
      if (layout[name]) layout[name] = { ...layout[name], fixedrange: true };
    }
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

const BASELINE_MARKER = { color: BASELINE_COLOR, symbol: "diamond-open", size: 14, line: { width: 2 } };

/** A trace each for the infeasible, pruned and complete trials, the baseline and the winners. */
function scatterTraces(xs, ys) {
  function trace(belongs, marker) {
    const indices = trialIndices.filter((i) => belongs(data.trials[i]) && xs[i] !== null);
    return {
      x: indices.map((i) => xs[i]),
      y: indices.map((i) => ys[i]),
      text: indices.map((i) => escapeLabel(data.trials[i].label)),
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
    trace((t) => t.baseline, BASELINE_MARKER),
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
      if (parameter.order) options.categoryarray = parameter.order.map(escapeLabel);
    }
    const layout = { xaxis: axis(parameter.name, options), yaxis: objectiveAxis(objective) };
    const ys = objectiveValues(objective);
    const traces = scatterTraces(xs, ys);
    if (parameter.off_scale.some((label) => label !== null)) {
      addOffScaleStrip(parameter, ys, traces, layout);
    }
    plot(panels[index], traces, layout);
  });
}

/** Adds a strip at a panel's left, for values such as a baseline's 0 beside a log scale. */
function addOffScaleStrip(parameter, ys, traces, layout) {
  const labels = parameter.off_scale.map((label) => (label === null ? null : escapeLabel(label)));
  traces.push(...scatterTraces(labels, ys).map((trace) => ({ ...trace, xaxis: "x2" })));
  layout.xaxis.domain = [OFF_SCALE_SHARE + OFF_SCALE_GAP, 1];
  layout.xaxis2 = axis("", { type: "category", domain: [0, OFF_SCALE_SHARE] });
  layout.yaxis.anchor = "x2";
}

// Learning curves.

// A "source" is what the curves can show: a logged key by epoch, or the study's reports by step.

function loggedSource(key) {
  const curveOf = ({ curves }) => ({ xs: curves.epoch ?? [], ys: curves[key] ?? [] });
  return { name: key, xTitle: "epoch", yTitle: key, curveOf };
}

function reportsSource() {
  const [metric] = data.metrics;
  const curveOf = ({ reports }) => ({ xs: reports.steps, ys: reports.values });
  return { name: `${metric}, at each report`, xTitle: "step", yTitle: metric, curveOf };
}

const loggedKeys = new Set(data.trials.flatMap((trial) => Object.keys(trial.curves)));
loggedKeys.delete("epoch");
const sources = [...loggedKeys].map(loggedSource);
const hasReports = data.trials.some((trial) => trial.reports?.steps.length > 0);
if (hasReports) sources.unshift(reportsSource());

const chosenSource = () => sources[byId("key").selectedIndex];
const valuesOf = (source) => data.trials.flatMap((trial) => source.curveOf(trial).ys);
const hasOwnColor = (trial) => trial.rank !== null && trial.rank < LEADER_COLORS.length;

/** One trace with the curves of all these trials. A null separates each from the next. */
function curvesTrace(trials, source, name, line, opacity = 1) {
  const trace = { x: [], y: [], text: [], name, line, opacity, mode: "lines" };
  for (const trial of trials) {
    const { xs, ys } = source.curveOf(trial);
    const rows = [...ys.keys()].filter((row) => ys[row] !== null);
    if (rows.length === 1) trace.mode = "lines+markers"; // one point makes no line
    trace.x.push(...rows.map((row) => xs[row] ?? row), null);
    trace.y.push(...rows.map((row) => ys[row]), null);
    trace.text.push(...rows.map(() => escapeLabel(trial.label)), "");
  }
  return { ...trace, hoverinfo: "text+x+y", marker: { size: 5, color: line.color } };
}

/** The chosen curves: a faint trace for each kind of trial, then the baseline and the leaders. */
function drawCurves() {
  const source = chosenSource();
  function groupTrace(trials, name, style, opacity) {
    const width = trials.length > MANY_LINES ? 0.4 : 1;
    const drawn = trials.filter((trial) => source.curveOf(trial).ys.some((y) => y !== null));
    return curvesTrace(drawn, source, `${name} (${drawn.length})`, { ...style, width }, opacity);
  }

  const unnamed = data.trials.filter((trial) => !trial.baseline && !hasOwnColor(trial));
  const ordinary = unnamed.filter((trial) => !trial.infeasible);
  const pruned = ordinary.filter((trial) => trial.pruned);
  const complete = ordinary.filter((trial) => !trial.pruned);
  const infeasible = unnamed.filter((trial) => trial.infeasible);
  const traces = [
    groupTrace(pruned, "pruned", { color: PRUNED_COLOR }, 0.6),
    groupTrace(complete, "other complete", { color: COMPLETE_COLOR }, 0.45),
  ];
  if (infeasible.length) {
    traces.push(groupTrace(infeasible, "infeasible", { color: INFEASIBLE_COLOR, dash: "dot" }, 0.6));
  }
  for (const baseline of data.trials.filter((trial) => trial.baseline)) {
    const line = { color: BASELINE_COLOR, width: 2.4, dash: "dash" };
    traces.push(curvesTrace([baseline], source, escapeLabel(baseline.label), line));
  }
  const leaders = data.trials.filter((trial) => hasOwnColor(trial) && !trial.baseline);
  const leadersWinnerLast = leaders.sort((a, b) => b.rank - a.rank);
  for (const leader of leadersWinnerLast) {
    const line = { color: LEADER_COLORS[leader.rank], width: leader.rank === 0 ? 3 : 1.6 };
    traces.push(curvesTrace([leader], source, escapeLabel(leader.label), line));
  }

  const legendBelow = { orientation: "h", x: 0, y: -0.18, yanchor: "top" };
  plot("curves", traces, {
    height: IS_NARROW ? 520 : 440,
    showlegend: true,
    legend: { traceorder: "reversed", ...(IS_NARROW ? legendBelow : {}) },
    xaxis: axis(source.xTitle),
    yaxis: axis(source.yTitle, scaleFor(valuesOf(source), byId("log").checked)),
  });
}

/** Sets the "log scale" box to suit the chosen source, and draws its curves. */
function showChosenSource() {
  byId("log").checked = needsLogScale(valuesOf(chosenSource()));
  drawCurves();
}

// The verdict's picture.

/** The finalist's and its rival's value under each new seed, with a dotted line at each mean. */
function drawSeeds() {
  const colors = [LEADER_COLORS[0], BASELINE_COLOR];
  const symbols = ["star", data.seeds[1].baseline ? "diamond-open" : "circle-open"];
  const seeds = data.seeds[0].values.map((_, index) => index + 1);
  const dots = data.seeds.map(({ label, values }, index) => ({
    x: seeds,
    y: values,
    name: escapeLabel(label),
    mode: "markers",
    marker: { ...BASELINE_MARKER, color: colors[index], symbol: symbols[index], size: 11 },
  }));
  dots[0].marker.line = { width: 0 };
  const means = data.seeds.map(({ values, mean }, index) => ({
    x: [0.5, values.length + 0.5],
    y: [mean, mean],
    name: "mean",
    mode: "lines",
    line: { color: colors[index], width: 1, dash: "dot" },
    showlegend: false,
  }));
  const allValues = data.seeds.flatMap(({ values }) => values);
  plot("seeds", [...dots, ...means], {
    height: 260,
    showlegend: true,
    legend: LEGEND_ABOVE,
    xaxis: axis("new seed (dotted: the means)", { dtick: Math.ceil(seeds.length / 10) }),
    yaxis: axis(data.metrics[0], scaleFor(allValues)),
  });
}

// The other plots, with a panel for each objective.

/** The best value so far, against the epochs spent, and the baseline's as a dashed line. */
function drawProgress() {
  const panels = newPanels("progress", data.metrics.length);
  const baseline = data.trials.find((trial) => trial.baseline && !trial.pruned);
  data.progress.forEach((points, objective) => {
    const x = points.map(([epochs]) => epochs);
    const y = points.map(([, best]) => best);
    const trace = { x, y, mode: "lines", line: { shape: "hv", color: COMPLETE_COLOR } };
    const traces = [{ ...trace, name: "best so far" }];
    if (baseline) {
      const value = baseline.values[objective];
      const line = { color: BASELINE_COLOR, width: 1.5, dash: "dash" };
      traces.push({ x: [0, x.at(-1)], y: [value, value], name: "baseline", mode: "lines", line });
    }
    plot(panels[objective], traces, {
      showlegend: traces.length > 1,
      legend: LEGEND_ABOVE,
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

byId("key").append(...sources.map(({ name }) => new Option(name)));
const firstOfTheMetric = sources.findIndex((source) => source.yTitle === data.metrics[0]);
byId("key").selectedIndex = Math.max(0, firstOfTheMetric);
byId("metric").append(...data.metrics.map((metric) => new Option(metric)));
byId("metric").hidden = !isMultiObjective;
byId("key").onchange = showChosenSource;
byId("log").onchange = drawCurves;
byId("metric").onchange = drawParameters;

if (data.seeds.length > 0) drawSeeds();

const hasValues = data.trials.some((trial) => trial.values.length > 0);
if (isMultiObjective && hasValues) drawFront();

if (data.progress[0].length > 0) drawProgress();
else byId("progress-part").remove();

if (sources.length > 0) showChosenSource();
else byId("curves-part").remove();

if (hasValues && data.parameters.length > 0) {
  drawParameters();
  drawImportances();
} else {
  byId("parameters-part").remove();
}

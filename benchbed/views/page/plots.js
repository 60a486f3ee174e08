// Draws one view. The panels of a measure share their axes, so that they can be compared by eye.

const PANELS_AT_ONCE = 6;
let charts = [];

function drawPlots(view, rows, most = PANELS_AT_ONCE) {
  hideTooltip();
  const plots = byId("plots");
  plots.style.minHeight = `${plots.offsetHeight}px`;  // or the page would scroll while it is empty
  charts.forEach(chart => chart.destroy());
  plots.replaceChildren();
  Object.assign(Chart.defaults, {color: themeColour("quiet"), borderColor: themeColour("rule")});

  const panels = (view?.measures ?? []).flatMap(measure => panelsOf(view, measure, rows));
  for (const panel of panels) panel.datasets = view.isSplit ? splitDatasets(panel) : lineDatasets(panel);
  // Every figure is placed first, since a chart takes the width that its figure has.
  const canvases = panels.slice(0, most).map(addFigure);
  charts = canvases.map((canvas, at) => drawPanel(canvas, panels[at], panels.filter(other => other.measure === panels[at].measure)));
  if (!panels.length) plots.append(element("p", "None of the chosen cases has this figure."));
  plots.style.minHeight = "";
  byId("plot-note").textContent = view?.note ?? (panels.flatMap(pointsOf).some(point => point.bar) ? "Pale bars are 95% intervals." : "");
  Object.assign(byId("more-plots"), {
    hidden: panels.length <= most,
    textContent: `Show more plots (${panels.length - most} left)`,
    onclick: () => drawPlots(view, rows, most + 2 * PANELS_AT_ONCE),
  });
}

const pointsOf = panel => panel.datasets.flatMap(dataset => dataset.data);

// In a list, the names run down the side and the values along x.
function lineDatasets({measure, along, isList, lines}) {
  const runs = data.history.map(([run]) => run);
  return lines.map((line, place) => {
    const points = line.filter(row => !isHidden(row)).flatMap(row => {
      if (measure.curve) return row.curves[measure.curve].map(([x, value]) => ({x, y: value, value, row}));
      const value = row.figures[measure.metric], point = {value, bar: interval(row, measure.metric), row};
      if (isList) return {...point, x: value, y: place};
      return {...point, x: along === "run" ? runs.indexOf(row.axes.run) : row.axes[along], y: value};
    });
    line.style = styleOf(line, along);
    const {colour, dash, marker} = line.style;
    return {
      label: line.name, data: points.sort((a, b) => a.x - b.x), showLine: !isList, clip: false,
      borderWidth: 1.6, borderColor: colour, backgroundColor: colour, borderDash: dash,
      pointStyle: isList ? "circle" : marker, pointRadius: measure.curve && points.length > 20 ? 1 : 3.5,
    };
  });
}

const PHASE_COLOURS = {loading: "#E69F00", forward: "#56B4E9", backward: "#0072B2", optimiser: "#009E73", "everything else": "#CC79A7"};
const phaseColour = phase => PHASE_COLOURS[phase] ?? (phase.startsWith("forward") ? "#B5DCF2" : "#999999");

function splitDatasets({lines}) {
  const byPhase = new Map();
  lines.forEach(([row], place) => {
    let start = 0;
    for (const [phase, share] of isHidden(row) ? [] : row.split) {
      if (!byPhase.has(phase)) byPhase.set(phase, []);
      byPhase.get(phase).push({x: start + share / 2, y: place, value: share, span: [start, start + share], phase, row});
      start += share;
    }
  });
  return [...byPhase].map(([phase, points]) => ({label: phase, data: points, borderColor: phaseColour(phase), pointRadius: 0}));
}

function addFigure(panel) {
  const {view, measure, facets, rows, lines, isList} = panel;
  const where = nameOf(rows[0], facets.filter(axis => axis !== "machine" || !facets.includes("run")));
  const caption = [view.measures.length > 1 ? measure.title : view.title, where].filter(Boolean).join(": ");
  const canvas = element("canvas", "", {tabIndex: 0, role: "application", ariaLabel: `${caption}. The arrow keys read its values.`});
  const frame = element("div", "", {className: "canvas"}), legend = element("div", "", {className: "legend"});
  if (isList) {
    const isWrapped = lines.some(line => wrapped(line.name + listMark(line[0])).length > 1);
    frame.style.height = `${3.5 + (isWrapped ? 2.1 : 1.35) * lines.length}rem`;
  }
  frame.append(canvas);
  if (view.isSplit) legend.append(...panel.datasets.map(phaseEntry));
  else if (!isList && (lines.length > 1 || lines[0].some(isHidden))) legend.append(...lines.map(legendButton));
  const figure = element("figure");
  figure.append(element("figcaption", caption), frame, legend);
  byId("plots").append(figure);
  return canvas;
}

function swatch(colour, lineWidth, dash = [], marker = null) {
  const canvas = element("canvas", "", {width: 30, height: 12}), context = canvas.getContext("2d");
  Object.assign(context, {strokeStyle: colour, fillStyle: colour, lineWidth});
  context.setLineDash(dash);
  context.moveTo(0, 6);
  context.lineTo(30, 6);
  context.stroke();
  context.setLineDash([]);
  if (marker) Chart.helpers.drawPoint(context, {pointStyle: marker, radius: 3.5, borderWidth: 1}, 15, 6);
  return canvas;
}

function phaseEntry({label, borderColor}) {
  const entry = element("span", label);
  entry.prepend(swatch(borderColor, 10));
  return entry;
}

function legendButton(line) {
  const buttons = () => [...document.querySelectorAll(".legend button")];
  const button = element("button", line.name, {ariaPressed: String(!line.every(isHidden)), onclick() {
    const place = buttons().indexOf(button);
    toggleSeries(line);
    buttons()[place]?.focus();  // the legend has been drawn anew
  }});
  button.prepend(swatch(line.style.colour, 1.6, line.style.dash, line.style.marker));
  return button;
}

function scalesOf(panel, siblings) {
  const {view, measure, along, isList, lines} = panel;
  const values = valueScale(measure, view.isSplit ? [0, 1] : siblings.flatMap(pointsOf).flatMap(barEnds));
  if (isList) return {x: values, y: namedScale(lines.map(line => wrapped(line.name + listMark(line[0]))), {reverse: true})};
  if (view.isHistory) return {x: namedScale(data.history.map(([, commit]) => commit)), y: values};
  if (view.x) return {x: valueScale(view.x, siblings.flatMap(pointsOf).map(point => point.x)), y: values};
  const alike = siblings.filter(other => other.along === along).flatMap(other => other.rows);
  return {x: numericAxisScale(along, alike.map(row => row.axes[along])), y: values};
}

function listMark(row) {
  if (row.training === "different") return " (trains differently)";
  return row.isRecommended ? " (recommended)" : "";
}

function drawPanel(canvas, panel, siblings) {
  const chart = new Chart(canvas, {
    type: "scatter", data: {datasets: panel.datasets}, plugins: [markings(panel)],
    options: {
      animation: false, maintainAspectRatio: false, events: [], scales: scalesOf(panel, siblings),
      plugins: {legend: {display: false}, tooltip: {enabled: false}},
    },
  });
  followPointer(chart, panel);
  return chart;
}

// What Chart.js does not draw: the intervals, the parts of a split, and the line at 1×.
function markings({measure, isList}) {
  function stroke({ctx, scales}, style, ends) {
    ctx.save();
    Object.assign(ctx, style);
    ctx.beginPath();
    for (const [x, y] of ends) ctx.lineTo(scales.x.getPixelForValue(x), scales.y.getPixelForValue(y));
    ctx.stroke();
    ctx.restore();
  }
  return {
    id: "markings",
    beforeDatasetsDraw(chart) {
      const {x, y} = chart.scales;
      if (measure.unit === "ratio")
        stroke(chart, {strokeStyle: themeColour("ink"), lineWidth: 1.2}, isList ? [[1, y.min], [1, y.max]] : [[x.min, 1], [x.max, 1]]);
      for (const {borderColor: strokeStyle, data: points} of chart.data.datasets) {
        for (const point of points) {
          if (point.span) stroke(chart, {strokeStyle, lineWidth: 20}, point.span.map(end => [end, point.y]));
          if (!point.bar) continue;
          const ends = barEnds(point).map(end => isList ? [end, point.y] : [point.x, end]);
          stroke(chart, {strokeStyle, lineWidth: 4, globalAlpha: 0.3}, ends);
        }
      }
    },
  };
}

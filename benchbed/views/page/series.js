// How cases become panels and lines, and how each line looks. The look is settled from all the data,
// so that it stays the same whatever is filtered out or plotted.

const PANEL_AXES = ["machine", "run", "task", "workload", "device", "hidden", "weights"];
const MOST_LINES = 10, MOST_NAMES = 24;
const DASHES = [[], [6, 4], [2, 3], [8, 3, 2, 3]];
const MARKERS = ["circle", "rect", "triangle", "rectRot", "crossRot", "star", "cross"];

const isNumeric = axis => data.axes[axis].values.every(value => value === null || typeof value === "number");

// The first numeric axis that varies runs along x. One that only follows from others, as the thread
// count can from a lever, would give no line a second point.
function axisAlong(rows, preferred) {
  const names = Object.keys(data.axes);
  const variesAlone = axis => groupBy(rows, names.filter(name => name !== axis)).length < rows.length;
  return [preferred, "batch_size", "density", ...names.filter(variesAlone)].find(
    axis => axis in data.axes && axis !== "seed" && isNumeric(axis)
      && groupBy(rows, [axis]).length > 1 && rows.every(row => row.axes[axis] > 0));
}

const usualAlong = axisAlong(data.rows);
const outsidePanels = ["backend", ...Object.keys(data.axes)].filter(axis => !PANEL_AXES.includes(axis));
const seriesAxes = splitting(data.rows, outsidePanels.filter(axis => axis !== usualAlong));
const colourAxis = seriesAxes[0] ?? usualAlong;

function colourOf(line) {
  const [first] = line;
  if (!colourAxis || colourAxis === "backend" || groupBy(line, [colourAxis]).length > 1) return readable(first.colour);
  const place = data.axes[colourAxis].values.indexOf(first.axes[colourAxis]);
  return readable(data.palette[place % data.palette.length]);
}

// On a dark page, a dark colour is mixed with white until it stands out.
function readable(colour) {
  if (!isDark()) return colour;
  const channels = [1, 3, 5].map(at => parseInt(colour.slice(at, at + 2), 16) / 255);
  const brightness = 0.299 * channels[0] + 0.587 * channels[1] + 0.114 * channels[2];
  const white = Math.max(0, (0.6 - brightness) / (1 - brightness));
  return `rgb(${channels.map(value => Math.round(255 * (value + white * (1 - value))))})`;
}

// Lines of one colour differ in their dashes and markers.
function styleOf(line, along) {
  const [first] = line;
  const axes = outsidePanels.filter(axis => axis !== along && axis !== colourAxis);
  const sameColour = data.rows.filter(row => colourAxis === along || row.axes[colourAxis] === first.axes[colourAxis]);
  const place = groupBy(sameColour, axes).findIndex(rows => rows.includes(first));
  return {colour: colourOf(line), dash: DASHES[place % DASHES.length], marker: MARKERS[place % MARKERS.length]};
}

// A hidden series is stored as the values that its rows share, so it is found again in another plot.
function seriesKey(line) {
  const shared = outsidePanels.filter(axis => axis in data.axes && groupBy(line, [axis]).length === 1 && groupBy(data.rows, [axis]).length > 1);
  const wanted = seriesAxes.length && line.isMetricLine ? shared.filter(axis => axis !== usualAlong) : shared;
  return String(new URLSearchParams(wanted.filter(axis => line[0].axes[axis] !== null).map(axis => [axis, line[0].axes[axis]])));
}

const hides = (key, row) => [...new URLSearchParams(key)].every(([axis, value]) => String(row.axes[axis]) === value);
const isHidden = row => state.getAll("hide").some(key => hides(key, row));

function toggleSeries(line) {
  const keys = state.getAll("hide");
  const isShown = !line.every(isHidden);
  choose({hide: isShown ? [...keys, seriesKey(line)] : keys.filter(key => !line.some(row => hides(key, row)))});
}

// Each panel has its rows, the axes that name it, the axis along x, and its lines.
function panelsOf(view, measure, rows) {
  const shown = rows.filter(measure.has);
  const facets = splitting(shown, PANEL_AXES.filter(axis => !(view.isHistory && axis === "run")));
  // Panels that have the same axis along x can be compared at a glance.
  const common = axisAlong(shown, view.along);
  return groupBy(shown, facets).flatMap(members => {
    const along = view.isHistory ? "run" : view.x || view.isSplit ? undefined : axisAlong(members, view.along ?? common);
    return layOut({view, measure, facets, along, isList: !along && !view.x}, members);
  });
}

function layOut(panel, rows) {
  const lineAxes = splitting(rows, ["backend", ...Object.keys(data.axes)].filter(axis => axis !== panel.along));
  const lines = groupBy(rows, lineAxes), most = panel.isList ? MOST_NAMES : MOST_LINES;
  for (const line of lines) Object.assign(line, {name: nameOf(line[0], lineAxes) || line[0].name, isMetricLine: !panel.view.x});
  if (lines.length <= most) return [{...panel, rows, lines}];
  if (lineAxes.length > 1) {
    const size = axis => axis === "backend" ? 0 : groupBy(rows, [axis]).length;
    const [widest] = [...lineAxes].sort((a, b) => size(b) - size(a));
    return groupBy(rows, [widest]).flatMap(part => layOut({...panel, facets: [...panel.facets, widest]}, part));
  }
  const pages = [];
  for (let first = 0; first < lines.length; first += most) pages.push(lines.slice(first, first + most));
  return pages.map(page => ({...panel, rows: page.flat(), lines: page}));
}

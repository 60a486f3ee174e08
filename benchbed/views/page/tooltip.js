// A point's figures, for the mouse and for the keyboard.

const REACH = 12;  // pixels from the pointer
const OVERLAP = 1.5;  // points this close cannot be told apart, so all of them are shown
const MOST_OVERLAPPING = 4;

function hideTooltip() {
  byId("tooltip").textContent = "";
}

function placeOf({scales}, point) {
  return {left: scales.x.getPixelForValue(point.x), top: scales.y.getPixelForValue(point.y)};
}

function distanceTo(chart, point, {offsetX, offsetY}) {
  const {left, top} = placeOf(chart, point);
  const halfWidth = point.span ? left - chart.scales.x.getPixelForValue(point.span[0]) : 0;
  return Math.hypot(Math.max(0, Math.abs(offsetX - left) - halfWidth), offsetY - top);
}

// The nearest point, and those that it overlaps.
function pointsUnder(chart, panel, event) {
  const near = pointsOf(panel).map(point => [distanceTo(chart, point, event), point]).filter(([distance]) => distance <= REACH);
  near.sort(([a], [b]) => a - b);
  const overlapping = near.filter(([distance]) => distance <= near[0][0] + OVERLAP).map(([, point]) => point);
  return overlapping.filter((point, at) => overlapping.findIndex(other => other.row === point.row) === at);
}

function describePoint({view, measure}, {row, x, value, phase}) {
  const lines = [row.name];
  if (phase) lines.push(`${phase}: ${formats.share(value)}`);
  if (view.x) lines.push(`${view.x.title}: ${formats[view.x.unit](x)}`, `${measure.title}: ${formats[measure.unit](value)}`);
  for (const metric of view.x ? [] : new Set([measure.metric, "samples_per_s", "speedup", "step_s"]))
    if (row.figures[metric] !== undefined) lines.push(`${data.metrics[metric].title}: ${figureText(row, metric)}`);
  if (row.training) lines.push(`${trainingTitle}: ${row.training}`);
  return [...lines, ...row.findings].join("\n");
}

function showTooltip(chart, panel, points) {
  if (!points.length) return hideTooltip();
  const texts = points.slice(0, MOST_OVERLAPPING).map(point => describePoint(panel, point));
  if (points.length > MOST_OVERLAPPING) texts.push(`and ${points.length - MOST_OVERLAPPING} more here`);
  const box = byId("tooltip"), corner = chart.canvas.getBoundingClientRect(), {left, top} = placeOf(chart, points[0]);
  box.textContent = texts.join("\n\n");
  box.style.left = `${Math.max(4, Math.min(corner.left + left + 10, document.documentElement.clientWidth - box.offsetWidth - 4))}px`;
  box.style.top = `${corner.top + scrollY + top + 12}px`;
}

// Left and right go through every point in turn. Up and down go to the nearest point of another series.
function followPointer(chart, panel) {
  const points = pointsOf(panel), canvas = chart.canvas;
  const series = panel.datasets.map(dataset => dataset.data).filter(line => points.includes(line[0]));
  let current = 0;
  function inSeries(offset) {
    const point = points[current], distance = other => Math.abs(placeOf(chart, other).left - placeOf(chart, point).left);
    const line = series[series.findIndex(line => line.includes(point)) + offset];
    return line ? points.indexOf(line.reduce((a, b) => distance(b) < distance(a) ? b : a)) : current;
  }
  const showCurrent = () => showTooltip(chart, panel, points.slice(current, current + 1));

  canvas.onmousemove = event => {
    const found = pointsUnder(chart, panel, event);
    canvas.style.cursor = found.length ? "pointer" : "";
    showTooltip(chart, panel, found);
  };
  canvas.onclick = event => pointsUnder(chart, panel, event).slice(0, 1).forEach(point => showEvidence(point.row));
  canvas.onmouseleave = canvas.onblur = hideTooltip;
  canvas.onfocus = () => canvas.matches(":focus-visible") && showCurrent();
  canvas.onkeydown = event => {
    if (event.altKey || event.metaKey || !points.length) return;  // Alt+Left is the browser's Back
    const moves = {
      ArrowRight: Math.min(current + 1, points.length - 1),
      ArrowLeft: Math.max(current - 1, 0),
      ArrowDown: inSeries(1),
      ArrowUp: inSeries(-1),
    };
    if (event.key in moves) {
      current = moves[event.key];
      showCurrent();
    } else if (event.key === "Enter") showEvidence(points[current].row);
    else if (event.key === "Escape") hideTooltip();
    else return;
    event.preventDefault();
  };
}

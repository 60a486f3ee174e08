// The data, its names and numbers in words, and speed-ups against a baseline that the reader picks.
// Users' text reaches the page through textContent and the canvas alone.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = id => document.getElementById(id);

function element(tag, text = "", properties = {}) {
  return Object.assign(document.createElement(tag), {textContent: text}, properties);
}

function groupBy(rows, axes) {
  const groups = new Map();
  for (const row of rows) {
    const key = JSON.stringify(axes.map(axis => row.axes[axis]));
    groups.has(key) ? groups.get(key).push(row) : groups.set(key, [row]);
  }
  return [...groups.values()];
}

// Those of the axes that split the rows further than the ones before them do.
function splitting(rows, axes) {
  const chosen = [];
  for (const axis of axes.filter(axis => axis in data.axes))
    if (groupBy(rows, [...chosen, axis]).length > groupBy(rows, chosen).length) chosen.push(axis);
  return chosen;
}

const phrases = Object.fromEntries(Object.entries(data.axes).map(
  ([name, axis]) => [name, new Map(axis.values.map((value, at) => [value, axis.phrases[at]]))]));
const nameOf = (row, axes) => axes.map(axis => phrases[axis].get(row.axes[axis])).filter(Boolean).join(" ");

function scaled(value, step, units) {
  const at = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log(Math.abs(value)) / Math.log(step) + 1e-9)));
  return `${Number((value / step ** at).toPrecision(3))} ${units[at]}`;
}

const formats = {
  count: value => value.toLocaleString("en", value < 100 ? {maximumSignificantDigits: 3} : {maximumFractionDigits: 0}),
  bytes: value => scaled(value, 1024, ["bytes", "KiB", "MiB", "GiB", "TiB"]),
  seconds: value => value ? scaled(value * 1e9, 1000, ["ns", "µs", "ms", "s"]) : "0 s",
  share: value => `${Number((100 * value).toPrecision(4))}%`,
  ratio: value => `${Number(value.toPrecision(3))}×`,
  flops: value => (value / 1e9).toFixed(1),
  number: value => String(Number(value.toPrecision(4))),
};

function interval(row, metric) {
  const [low, high] = [row.figures[`${metric}_low`], row.figures[`${metric}_high`]];
  return low < high ? [low, high] : null;
}

// The arithmetic of stats/speedups.py. A test holds the two together.

const mean = values => values.reduce((sum, value) => sum + value, 0) / values.length;

function moderated(values, [priorVariance, priorDegrees]) {
  if (values.length < 2) return {variance: 0, degrees: 0};
  const centre = mean(values), degrees = values.length - 1 + priorDegrees;
  const squares = values.reduce((sum, value) => sum + (value - centre) ** 2, 0);
  return {variance: (squares + priorDegrees * priorVariance) / degrees / values.length, degrees};
}

function speedup(row, base) {
  if (!row.unit || row.unit !== base.unit) return [];
  if (row === base) return [1, 1, 1];
  const [own, theirs] = [row.logSpeeds, base.logSpeeds], sides = [own, theirs].map(Object.values);
  if (!sides[0].length || !sides[1].length) {
    const times = [row, base].map(one => 1 / one.figures.samples_per_s || one.figures.step_s || one.figures.train_s);
    return times[0] && times[1] ? [times[1] / times[0]] : [];
  }
  const [alone, paired] = row.noise[0][0] >= base.noise[0][0] ? row.noise : base.noise;
  const differences = Object.keys(own).filter(group => group in theirs).map(group => own[group] - theirs[group]);
  const isPaired = differences.length > Math.min(sides[0].length, sides[1].length) / 2;
  const centre = mean(sides[0]) - mean(sides[1]), middle = isPaired ? mean(differences) : centre;
  const parts = isPaired ? [moderated(differences, paired)] : sides.map(side => moderated(side, alone));
  if (parts.some(part => !part.degrees)) return [Math.exp(centre)];
  const total = parts.reduce((sum, part) => sum + part.variance, 0);
  const degrees = total ** 2 / parts.reduce((sum, part) => sum + part.variance ** 2 / part.degrees, 0) || 1;
  const half = (data.studentT[Math.round(10 * degrees) - 10] ?? data.studentT.at(-1)) * Math.sqrt(total);
  return [centre, Math.min(centre, middle - half), Math.max(centre, middle + half)].map(Math.exp);
}

const givenSpeedups = new Map(data.rows.map(
  row => [row, [row.figures.speedup, row.figures.speedup_low, row.figures.speedup_high]]));

// Without an axis, each row goes back to the speed-up that it came with.
function setBaseline(axis, value) {
  const show = (row, values) => { [row.figures.speedup, row.figures.speedup_low, row.figures.speedup_high] = values; };
  const set = (row, base) => show(row, base ? speedup(row, base) : []);
  if (!axis) return data.rows.forEach(row => show(row, givenSpeedups.get(row)));
  const others = Object.keys(data.axes).filter(
    name => name !== axis && name !== "run" && !(axis === "run" && name === "machine") && !data.axes[name].follows.includes(axis));
  for (const rivals of groupBy(data.rows, others)) {
    const bases = rivals.filter(row => row.axes[axis] === value && !failed(row) && row.status !== "unsupported");
    const agrees = (a, b) => Object.keys(a.axes).every(
      name => name === axis || !data.axes[name].follows.includes(axis) || a.axes[name] === b.axes[name] || a.axes[name] === null || b.axes[name] === null);
    for (const row of rivals) {
      const fitting = bases.filter(base => agrees(row, base));
      set(row, fitting.find(base => base.axes.run === row.axes.run) ?? fitting[0]);
    }
  }
}

const failed = row => !["ok", "imported", "unsupported"].includes(row.status);

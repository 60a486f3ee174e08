// Speed-ups against a baseline that the reader picks. The arithmetic is that of stats/speedups.py,
// and the pairing that of analysis/speedups.py. Tests hold them together.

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
  const [alone, paired] = row.noise.map((own, kind) => own[0] >= base.noise[kind][0] ? own : base.noise[kind]);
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

function showSpeedup(row, values) {
  [row.figures.speedup, row.figures.speedup_low, row.figures.speedup_high] = values;
}

// The base with the row's threads and batch size, unless the code chose those. Its own run and backend come first.
function closestBase(row, bases, axis) {
  if (axis !== "threads") {
    const alike = bases.filter(base => base.axes.threads === row.axes.threads);
    bases = alike.length ? alike : bases.filter(base => base.hasOwnThreads && row.hasOwnThreads);
  }
  if (axis !== "batch_size") {
    const alike = bases.filter(base => base.axes.batch_size === row.axes.batch_size);
    bases = alike.length ? alike : bases.filter(base => base.hasOwnBatchSize || row.hasOwnBatchSize);
  }
  const distance = base => 2 * (base.axes.run !== row.axes.run) + (base.axes.backend !== row.axes.backend);
  return bases.sort((a, b) => distance(a) - distance(b))[0];
}

// Without an axis, each row goes back to the speed-up that it came with.
function setBaseline(axis, value) {
  if (!axis) return data.rows.forEach(row => showSpeedup(row, givenSpeedups.get(row)));
  const names = Object.keys(data.axes);
  // These come and go with the baseline's axis, as density does with weights.
  const optional = names.filter(name => data.axes[name].follows.includes(axis));
  const free = [axis, "run", "batch_size", "threads", ...optional, {run: "machine", subject: "backend"}[axis]];
  const agrees = (a, b) => optional.every(name => a.axes[name] === b.axes[name] || a.axes[name] === null || b.axes[name] === null);
  for (const rivals of groupBy(data.rows, names.filter(name => !free.includes(name)))) {
    const bases = rivals.filter(row => row.axes[axis] === value && !failed(row) && row.status !== "unsupported");
    for (const row of rivals) {
      const base = closestBase(row, bases.filter(base => agrees(row, base)), axis);
      showSpeedup(row, base ? speedup(row, base) : []);
    }
  }
}

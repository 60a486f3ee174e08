// What can be plotted. A view has one measure or more, and each measure gets panels of its own.

function metricView(metric, more = {}) {
  const measure = {
    ...data.metrics[metric], metric,
    has: row => row.figures[metric] !== undefined,
  };
  return {key: metric, title: measure.title, measures: [measure], ...more};
}

function curve(name, title, unit, more = {}) {
  return {title, unit, curve: name, has: row => name in row.curves, ...more};
}

const STEP = {title: "step", unit: "whole"};
const THINNED = "A long curve is thinned, and keeps its highest and lowest points.";
const OF_ROUND = data.isWatched ? "" : " in the case's first round";
const curveViews = [
  {
    key: "memory", title: "memory over the run", x: STEP, note: `Each line is one process${OF_ROUND}. ${THINNED}`,
    measures: [curve("host", "host memory (RSS)", "bytes", {zoom: true}), curve("device", "device memory in use", "bytes")],
  },
  {
    key: "time", title: "time a step over the run", x: STEP, note: `Each point is the mean of a block of steps${OF_ROUND}. ${THINNED}`,
    measures: [curve("step", "time a step", "seconds", {log: true})],
  },
  {
    key: "loss", title: "loss over the run", x: STEP, note: `Each point is the mean loss since the point before. ${THINNED}`,
    measures: [curve("loss", "loss", "number", {log: true, zoom: true})],
  },
  {
    key: "accuracy", title: "accuracy against time", x: {title: "training time", unit: "seconds", log: true},
    measures: [curve("accuracy", "test accuracy", "accuracy", {zoom: true})],
  },
];

const splitView = data.isWatched ? {
  key: "split", title: "where the wall clock went", isSplit: true,
  measures: [{title: "share of the wall clock", unit: "share", has: row => row.split.length > 0}],
} : {
  key: "split", title: "where a step's time goes", isSplit: true,
  note: "The split is sampled over a short stretch after the timed steps, so it can miss work that comes rarely.",
  measures: [{title: "share of a step's time", unit: "share", has: row => row.split.length > 0}],
};

const metricViews = data.plotted.map(metric => metricView(metric, metric === "sparse_speedup" ? {along: "density"} : {}));
const views = [...metricViews, splitView, ...curveViews].filter(
  view => view.measures.some(measure => data.rows.some(measure.has)));
if (data.history.length) {
  const metric = "step_s" in data.metrics ? "step_s" : "train_s";
  views.push(metricView(metric, {key: "history", title: "history over commits", isHistory: true}));
}

const viewNamed = key => views.find(view => view.key === key);
const openingView = viewNamed(data.openingView) ?? views[0];

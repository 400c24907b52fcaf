// The curves of all runs, with a chart for each metric.

const MAIN_METRICS = [
  ["train/reward", "Reward"],
  ["validation/accuracy", "Held-out accuracy"],
  ["validation/reward", "Held-out reward"],
  ["validation/loss", "Held-out loss"],
  ["validation/teacher_gap", "Held-out gap to the teacher"],
  ["train/mean_gen_tokens_per_sample", "Tokens in a completion"],
  ["train/entropy", "Entropy"],
  ["train/truncation_rate", "Share cut off"],
  ["train/kl_penalty", "KL from the reference"],
  ["train/teacher_gap", "Gap to the teacher"],
  ["train/grad_norm", "Gradient norm"],
  ["train/loss", "Loss"],
  ["train/accuracy", "Accuracy on pairs"],
  ["train/groups/mixed", "Groups whose rewards differ"],
  ["train/avg_turns_per_sample", "Turns in an episode"],
];
const COMPONENT = "train/rewards/";
const curveView = { hidden: new Set(), byTime: false, smoothing: 0, showsAll: false, filter: "" };

function chosenMetrics() {
  const names = [...new Set(RUNS.flatMap((run) => Object.keys(run.curves)))].sort();
  const differs = (a, b) => RUNS.some((run) => String(run.curves[a]?.values) !== String(run.curves[b]?.values));
  const isTelling = (name) => {
    if (name === "validation/reward") return differs(name, "validation/accuracy");
    return name !== "train/kl_penalty" || RUNS.some((run) => run.curves[name]?.values.some((value) => value !== 0));
  };
  const main = MAIN_METRICS.filter(([name]) => names.includes(name) && isTelling(name));
  const components = names.filter((name) => name.startsWith(COMPONENT));
  main.splice(2, 0, ...components.slice(0, 8).map((name) => [name, `Reward: ${name.slice(COMPONENT.length)}`]));
  if (!curveView.showsAll && !curveView.filter) return main;
  const others = names.filter((name) => !main.some(([known]) => known === name)).map((name) => [name, name]);
  return [...main, ...others].filter((both) => both.join(" ").toLowerCase().includes(curveView.filter));
}

function secondsAt({ steps, seconds }, step) {
  const after = steps.findIndex((known) => known >= step);
  return after < 1
    ? seconds.at(after)
    : scale([steps[after - 1], steps[after]], seconds[after - 1], seconds[after])(step);
}

/** Return a run's points. A new `part` begins wherever what is measured changed, and after a value that is not finite. */
function pointsOf(run, name, timeUnit) {
  const curve = run.curves[name];
  const isHeldOut = name.startsWith("validation/");
  const breaks = isHeldOut ? run.validation_changes : name.startsWith("train/reward") ? run.reward_changes : [];
  let gaps = 0;
  const points = curve.steps.flatMap((step, index) => {
    const value = curve.values[index];
    if (value == null) gaps += 1;
    const part = gaps + breaks.filter((first) => first <= step).length;
    const at = curveView.byTime ? secondsAt(run.clock, step) / timeUnit : step;
    return value == null
      ? []
      : { at, step, value, part, low: curve.low?.[index] ?? value, high: curve.high?.[index] ?? value };
  });
  const keep = isHeldOut ? 0 : curveView.smoothing;
  let total, weight;
  points.forEach((point, index) => {
    if (point.part !== points[index - 1]?.part) total = weight = 0;
    total = total * keep + point.value;
    weight = weight * keep + 1;
    point.smooth = total / weight;
  });
  return points;
}

function curveMarks({ run, points }, x, y) {
  const style = strokeOf(run);
  const place = (point, key) => `${x(point.at).toFixed(1)},${y(point[key]).toFixed(1)}`;
  return [...Map.groupBy(points, (point) => point.part).values()].map((part) => {
    const line = (key) => part.map((point) => place(point, key));
    const band = [...line("high"), ...line("low").reverse()].join(" ");
    const dots = points.length <= 25 || part.length === 1 ? part : [];
    return [
      part.some((point) => point.low < point.high) &&
        svg("polygon", { points: band, opacity: 0.15, style: { fill: style.stroke } }),
      curveView.smoothing > 0 &&
        svg("polyline", { class: "curve", points: line("value").join(" "), opacity: 0.2, style }),
      svg("polyline", { class: "curve", points: line("smooth").join(" "), style }),
      dots.map((point) =>
        svg("circle", { cx: x(point.at), cy: y(point.smooth), r: 2.4, style: { fill: style.stroke } }),
      ),
    ];
  });
}

function curveCard([name, title], runs, [timeUnit, timeName]) {
  const having = runs.filter((run) => run.curves[name]);
  const series = having
    .map((run) => ({ run, points: pointsOf(run, name, timeUnit) }))
    .filter(({ points }) => points.length);
  const all = series.flatMap(({ points }) => points);
  const places = [...new Set(all.map((point) => point.at))].sort((a, b) => a - b);
  const notFinite = sum(having.map((run) => run.curves[name].not_finite));

  function inspect(column) {
    const lines = series.map(({ run, points }) => {
      const point =
        points[
          nearest(
            points.map(({ at }) => at),
            places[column],
          )
        ];
      const range = point.low < point.high && ` (${number(point.low)} to ${number(point.high)})`;
      return html("div", runName(run), " ", html("strong", number(point.value, 4)), range, ` at step ${point.step}`);
    });
    return { xs: [places[column]], content: [html("div.quiet", name), lines] };
  }

  const drawing =
    all.length > 0 &&
    chart({
      label: title,
      height: 164,
      xRange: padded(extent(places), 0.02),
      yRange: padded(extent(all.flatMap((point) => [point.low, point.high]))),
      xTitle: curveView.byTime ? timeName : "step",
      xUnit: curveView.byTime ? 0 : 1,
      size: [places.length, 1],
      marks: (x, y) => series.map((one) => curveMarks(one, x, y)),
      locate: (at) => [nearest(places, at), 0],
      inspect,
    });
  const warning = notFinite > 0 && html("div.bad", `Not finite at ${counted(notFinite, "step")}`);
  return having.length > 0 && html("div.card", html("h3", { title: name }, title), drawing, warning);
}

function showCurves() {
  if (!RUNS.some((run) => run.clock.steps.length)) return fill(bodyOf("curves"), scope("No step has finished yet."));
  const charts = html("div.charts");
  const longest = extent(RUNS.map((run) => run.clock.seconds.at(-1) ?? 0))[1];
  const time = longest < 300 ? [1, "seconds"] : longest < 18000 ? [60, "minutes"] : [3600, "hours"];

  function update(changes) {
    Object.assign(curveView, changes);
    const runs = RUNS.filter((run) => !curveView.hidden.has(run));
    fill(
      charts,
      chosenMetrics().map((metric) => curveCard(metric, runs, time)),
    );
    if (!charts.children.length) fill(charts, scope("No curve matches."));
  }

  const toggle = (run) =>
    checkbox(runName(run), true, (isOn) => {
      curveView.hidden[isOn ? "delete" : "add"](run);
      update();
    });
  const slider = html("input", {
    type: "range",
    min: 0,
    max: 0.95,
    step: 0.05,
    value: 0,
    oninput: () => update({ smoothing: +slider.value }),
  });
  const thinned = RUNS.flatMap((run) => Object.values(run.curves)).find((curve) => curve.low);
  fill(
    bodyOf("curves"),
    scope(
      "The curves cover every step.",
      thinned &&
        ` A long one has ${thinned.steps.length} points, each the mean of the steps up to it, in a band from their lowest to their highest.`,
      RUNS.some((run) => run.validation_changes.length + run.reward_changes.length) &&
        " A curve breaks where what it measures changed.",
    ),
    html(
      "div.controls",
      menu(
        "Against",
        [
          [false, "Steps"],
          [true, "Time"],
        ],
        false,
        (byTime) => update({ byTime }),
      ),
      field("Smoothing", slider),
      checkbox("All metrics", false, (showsAll) => update({ showsAll })),
      searchBox("Find a metric", (text) => update({ filter: text.trim().toLowerCase() })),
    ),
    RUNS.length > 1 && html("div.controls", RUNS.map(toggle)),
    charts,
  );
  update();
}

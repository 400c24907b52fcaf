// The frame of every chart: its scales, axes and cursor, which follows the pointer or the arrow keys.

const tooltip = document.getElementById("tooltip");
const painters = new WeakMap();
const resizing = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    if (target.isConnected) painters.get(target)();
    else resizing.unobserve(target);
  }
});

function ticks([low, high], wanted, smallest = 0) {
  const rough = (high - low) / Math.max(wanted, 1);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((factor) => factor * unit >= rough) * unit, smallest);
  const first = Math.ceil(low / step - 1e-9);
  const count = Math.floor(high / step + 1e-9) - first + 1;
  return count > 0 && count < 50 ? Array.from({ length: count }, (_, index) => (first + index) * step + 0) : [];
}

/** Widen a range a little, and give one of a single value some width. */
function padded([low, high], share = 0.06) {
  const isFlat = high - low <= 1e-9 * Math.abs(high);
  const margin = isFlat ? Math.abs(high) / 2 || 1 : (high - low) * share;
  return [low - margin, high + margin];
}

const scale =
  ([low, high], from, to) =>
  (value) =>
    from + ((value - low) / (high - low)) * (to - from);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const numberTicks = (range, wanted, smallest) =>
  ticks(range, wanted, smallest).map((value) => [value, number(value, 6)]);

/** Return the colour of a share from 0, where nothing passed, to 1. */
function shade(share) {
  const [end, weight] = share < 0.5 ? ["--none", 1 - 2 * share] : ["--all", 2 * share - 1];
  return `color-mix(in oklab, var(${end}) ${Math.round(100 * weight)}%, var(--some))`;
}

function box(x, y, [left, right], [bottom, top], settings) {
  const [upper, lower] = extent([y(top), y(bottom)]);
  return svg("rect", { x: x(left), y: upper, width: x(right) - x(left), height: lower - upper, ...settings });
}

function showTooltip(left, top, content) {
  fill(tooltip, content).hidden = false;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const fits = left + 14 + width < document.documentElement.clientWidth;
  tooltip.style.left = `${Math.max(fits ? left + 14 : left - 14 - width, 4)}px`;
  tooltip.style.top = `${clamp(top + 14, 4, innerHeight - height - 4)}px`;
}

/**
 * Make a chart, which is drawn again whenever its width changes.
 *
 * `xRange` and `yRange` are in the data's units. `xTicks(wanted)` and `yTicks(wanted)` give `[value, text]` pairs, and
 * `marks(x, y)` gives the shapes. The cursor is on a grid of `size` columns and rows: `locate(x, y)` gives the place of
 * a point, `inspect(column, row)` gives that place's `xs`, `ys` and `content`, and `open` acts on it.
 */
function chart(spec) {
  const { label, height, xRange, yRange, xTitle, size } = spec;
  const host = html("div.chart", {
    tabindex: 0,
    role: "img",
    "aria-label": `${label}. The arrow keys read its values.`,
  });
  host.style.height = `${height}px`;
  const cursor = svg("g", { class: "cursor" });
  let x, y, frame;
  let place = [size[0] - 1, 0];

  painters.set(host, () => {
    const width = Math.max(host.clientWidth, 200);
    const yTicks = spec.yTicks?.(height / 28, width) ?? numberTicks(yRange, height / 28);
    const left = 12 + 6.3 * extent([3, ...yTicks.map(([, text]) => text.length)])[1];
    frame = { left, right: width - 12, top: 6, bottom: height - (xTitle ? 34 : 20) };
    x = scale(xRange, frame.left, frame.right);
    y = scale(yRange, frame.bottom, frame.top);
    const xTicks = spec.xTicks?.((width - left) / 55) ?? numberTicks(xRange, (width - left) / 55, spec.xUnit);
    const axes = [
      yTicks.map(([value, text]) => [
        !spec.hasNoGrid && svg("line", { class: "grid", x1: frame.left, x2: frame.right, y1: y(value), y2: y(value) }),
        svg("text", { x: frame.left - 6, y: y(value) + 4, "text-anchor": "end" }, text),
      ]),
      xTicks.map(([value, text]) => svg("text", { x: x(value), y: frame.bottom + 15, "text-anchor": "middle" }, text)),
      xTitle && svg("text", { x: (frame.left + frame.right) / 2, y: height - 3, "text-anchor": "middle" }, xTitle),
    ];
    fill(host, svg("svg", { width, height }, axes, spec.marks(x, y), fill(cursor)));
  });

  function moveTo([column, row], pointer) {
    place = [clamp(column, 0, size[0] - 1), clamp(row, 0, size[1] - 1)];
    const { xs, ys = yRange, content } = spec.inspect(...place);
    const line = () => svg("line", { x1: x(xs[0]), x2: x(xs[0]), y1: frame.top, y2: frame.bottom, opacity: 0.4 });
    fill(cursor, xs.length > 1 ? box(x, y, xs, ys, {}) : line());
    const corner = host.getBoundingClientRect();
    showTooltip(pointer?.clientX ?? corner.left + x(xs.at(-1)), pointer?.clientY ?? corner.top + y(ys[1]), content);
  }

  function follow(event) {
    if (!frame) return;
    const along = (range, from, to, offset) => scale([from, to], ...range)(offset);
    const corner = host.getBoundingClientRect();
    const dataX = along(xRange, frame.left, frame.right, event.clientX - corner.left);
    moveTo(spec.locate(dataX, along(yRange, frame.bottom, frame.top, event.clientY - corner.top)), event);
  }

  function leave() {
    fill(cursor);
    tooltip.hidden = true;
  }

  function press(event) {
    const rows = size[1] > 1 && { ArrowUp: [0, -1], ArrowDown: [0, 1], PageUp: [0, -10], PageDown: [0, 10] };
    const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], Home: [-size[0], 0], End: [size[0], 0], ...rows }[event.key];
    if (move && !event.altKey && frame) {
      event.preventDefault();
      moveTo([place[0] + move[0], place[1] + move[1]]);
    } else if (event.key === "Enter") spec.open?.(...place);
    else if (event.key === "Escape") leave();
  }

  function click(event) {
    follow(event);
    spec.open?.(...place);
  }

  resizing.observe(host);
  if (spec.open) host.style.cursor = "pointer";
  return configure(host, {
    onpointermove: follow,
    onclick: click,
    onpointerleave: leave,
    onblur: leave,
    onkeydown: press,
  });
}

/** Return the index of the value that is nearest to `wanted`. */
function nearest(values, wanted) {
  return values.reduce(
    (best, value, index) => (Math.abs(value - wanted) < Math.abs(values[best] - wanted) ? index : best),
    0,
  );
}

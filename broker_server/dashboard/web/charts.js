// Draws the charts that charts.py builds, using Chart.js.

const COLOR_COUNT = 8; // page.css defines --series-0 to --series-7.

const getElement = (id) => document.getElementById(id);
const formatInteger = (number) => number.toLocaleString("en");
const formatNumber = (number) => number.toLocaleString("en", { maximumSignificantDigits: 4 });

/** Create a `tag` element with `attributes` and `children`. Strings become text nodes, never markup. */
function createElement(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const UNIT_FORMATTERS = {
  fraction: (value) => `${formatNumber(100 * value)}%`,
  number: formatNumber,
  epsilon: formatNumber,
  count: formatInteger,
  seconds: (value) => `${formatNumber(value)} s`,
  bytes(value) {
    const exponent = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), 4);
    return `${formatNumber(value / 1000 ** exponent)} ${["B", "kB", "MB", "GB", "TB"][exponent]}`;
  },
};

/** Keeps the #charts element in sync with a list of chart specifications. */
class ChartsView {
  #chartsByTitle = new Map();
  #specs = [];

  constructor() {
    Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#drawCharts(true));
  }

  /** Show the charts in `specs`, unless they are already shown. */
  render(specs) {
    if (JSON.stringify(specs) === JSON.stringify(this.#specs)) return;
    const joinTitles = (charts) => charts.map((chart) => chart.title).join();
    const haveTitlesChanged = joinTitles(specs) !== joinTitles(this.#specs);
    this.#specs = specs;
    this.#drawCharts(haveTitlesChanged);
  }

  /** Update the data of every chart. If `shouldRecreate` is true, destroy the existing charts first. */
  #drawCharts(shouldRecreate) {
    const style = getComputedStyle(document.body);
    const getColor = (name) => style.getPropertyValue(`--${name}`);
    if (shouldRecreate) {
      for (const chart of this.#chartsByTitle.values()) chart.destroy();
      this.#chartsByTitle.clear();
      getElement("charts").replaceChildren();
      Chart.defaults.color = getColor("muted");
      Chart.defaults.borderColor = getColor("border");
    }
    for (const { title, unit, series } of this.#specs) {
      if (!this.#chartsByTitle.has(title)) this.#chartsByTitle.set(title, this.#createChart(title, unit));
      const chart = this.#chartsByTitle.get(title);
      chart.data.datasets = series.map(({ label, points, colorIndex, isReference }, index) => {
        const color = getColor(`series-${colorIndex % COLOR_COUNT}`);
        // Reuse the dataset object, so that a series that the user has hidden stays hidden.
        return Object.assign(chart.data.datasets[index] ?? {}, {
          label,
          data: points.map(([x, y]) => ({ x, y })),
          borderColor: color,
          backgroundColor: color,
          borderDash: isReference ? [5, 4] : [],
          borderWidth: isReference || points.length > 150 ? 1.25 : 2,
          pointRadius: points.length < 20 && !isReference ? 2.5 : 0,
        });
      });
      chart.options.plugins.legend.display = series.length > 1;
      const formatValue = UNIT_FORMATTERS[unit];
      const lastValues = series.map(({ label, points }) => `${label} ends at ${formatValue(points.at(-1)[1])}`);
      chart.canvas.setAttribute("aria-label", `${title}, by round: ${lastValues.join("; ")}`);
      chart.update();
    }
  }

  /** Append an empty chart to #charts, and return its Chart.js instance. */
  #createChart(title, unit) {
    const canvas = createElement("canvas", { role: "img" });
    const caption = createElement("figcaption", {}, title);
    const plot = createElement("div", { class: "plot" }, canvas);
    getElement("charts").append(createElement("figure", { class: "card" }, caption, plot));
    const formatValue = UNIT_FORMATTERS[unit];
    return new Chart(canvas, {
      type: "line",
      options: {
        animation: false,
        maintainAspectRatio: false,
        parsing: false,
        locale: "en",
        interaction: { mode: "nearest", axis: "x", intersect: false },
        scales: {
          x: {
            type: "linear",
            bounds: "data",
            min: 0,
            grid: { display: false },
            ticks: { precision: 0, maxTicksLimit: 7, maxRotation: 0, includeBounds: false },
          },
          y: {
            beginAtZero: !["fraction", "number"].includes(unit),
            border: { display: false },
            ticks: { maxTicksLimit: 5, callback: formatValue, precision: unit === "count" ? 0 : undefined },
          },
        },
        plugins: {
          legend: { position: "bottom", labels: { boxWidth: 14, boxHeight: 0, padding: 8 } },
          tooltip: {
            callbacks: {
              title: ([point]) => `Round ${formatInteger(point.parsed.x)}`,
              label: (point) => `${point.dataset.label}: ${formatValue(point.parsed.y)}`,
            },
          },
        },
      },
    });
  }
}

// Draws the report's charts, and swaps the displayed view. `report.html` writes the data that it reads.
// Users' text reaches the page only as markup that Jinja escaped, as `textContent`, or as text on a canvas.
const MAX_MATCHES = 7;
const MIN_MARKER_SPACING = 10; // pixels
const MAX_TOOLTIP_CHARACTERS = 36; // of a name: fits a width of 390 px
const viewElement = document.getElementById("view");
const axisLabels = JSON.parse(document.getElementById("axis-labels").textContent);

Chart.defaults.animation = false;
Chart.defaults.locale = "en-US";
Chart.defaults.color = "#586574";
Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;

function truncateText(text, maxLength) {
  const characters = [...text];
  return characters.length > maxLength ? `${characters.slice(0, maxLength - 1).join("")}…` : text;
}

function formatValue(value, decimals, signed) {
  const signDisplay = signed ? "exceptZero" : "negative";
  const options = { minimumFractionDigits: decimals, maximumFractionDigits: decimals, signDisplay };
  return value.toLocaleString("en-US", options).replace("-", "−");
}

function formatTick(value, index, ticks) {
  const maxMagnitude = Math.max(Math.abs(ticks[0].value), Math.abs(ticks.at(-1).value));
  const notation = maxMagnitude >= 100_000 ? "compact" : "standard";
  return value.toLocaleString("en-US", { notation, maximumSignificantDigits: 10 }).replace("-", "−");
}

// A line's values are integers in units of 10 ** -decimals, and start at the index `start` of the x axis.
function decodeValues(values, start, chart) {
  const decoded = values.map((value) => (value === null ? null : value / 10 ** chart.decimals));
  return [...Array(start).fill(null), ...decoded];
}

function makeDatasets(line, chart) {
  const data = decodeValues(line.values, line.start, chart);
  const common = { label: line.label, data, borderColor: line.color, backgroundColor: line.color };
  if (line.style === "bar") return [{ ...common, type: "bar", stack: "bars", order: 2, categoryPercentage: 0.95 }];
  if (line.style === "band") {
    const upper = decodeValues(line.upper, line.start, chart);
    if (line.values.length === 1 || chart.categorical) {
      const ranges = data.map((value, index) => (value === null ? null : [value, upper[index]]));
      return [{ ...common, type: "bar", data: ranges, lower: data, upper, grouped: false, maxBarThickness: 24, order: 2 }];
    }
    const band = { ...common, borderWidth: 0, pointRadius: 0, pointHoverRadius: 0, order: 2 };
    return [{ ...band, lower: data, upper, fill: "+1" }, { ...band, data: upper, isUpperBound: true }];
  }
  const hasMarkers = (canvasChart) => !chart.x && canvasChart.width / canvasChart.data.labels.length >= MIN_MARKER_SPACING;
  const isIsolated = (index) => data[index - 1] == null && data[index + 1] == null;
  return [{
    ...common,
    stack: line.label,
    showLine: !chart.categorical,
    borderWidth: line.style === "thick" ? 2.4 : 1.4,
    borderDash: line.style === "dashed" ? [5, 3] : [],
    pointRadius: (context) => (chart.categorical ? 5 : hasMarkers(context.chart) || isIsolated(context.dataIndex) ? 2 : 0),
  }];
}

function formatTooltipLine({ dataset, dataIndex }, chart) {
  const arrays = dataset.upper ? [dataset.lower, dataset.upper] : [dataset.data];
  const values = arrays.map((array) => formatValue(array[dataIndex], Math.max(chart.decimals, 0), chart.signed));
  return `${truncateText(dataset.label, MAX_TOOLTIP_CHARACTERS)}: ${values.join(" to ")}`;
}

function drawChart(canvas) {
  const chart = JSON.parse(canvas.dataset.chart);
  const { ticks, titles } = chart.x ? { ticks: chart.x, titles: chart.x } : axisLabels[chart.axis];
  const xTicks = chart.x
    ? { maxRotation: 0, maxTicksLimit: 8, callback: formatTick }
    : { maxRotation: 0, autoSkipPadding: 18, maxTicksLimit: 10 };
  new Chart(canvas, {
    type: "line",
    data: {
      labels: chart.x ?? ticks.map((tick) => truncateText(tick, MAX_TOOLTIP_CHARACTERS / 2)),
      datasets: chart.lines.flatMap((line) => makeDatasets(line, chart)),
    },
    options: {
      maintainAspectRatio: false,
      interaction: { mode: "index", intersect: false },
      scales: {
        x: { type: chart.x ? "linear" : "category", stacked: chart.stacked, grid: { display: false }, ticks: xTicks },
        y: {
          stacked: chart.stacked,
          beginAtZero: chart.from_zero,
          border: { display: false },
          grid: { color: (context) => (context.tick?.value === 0 ? "#9aa5b1" : "#edf0f3") },
          ticks: { maxTicksLimit: 7, callback: formatTick },
        },
      },
      plugins: {
        legend: { display: false },
        tooltip: {
          filter: ({ dataset, raw }) => !dataset.isUpperBound && raw !== null && !(chart.stacked && raw === 0),
          callbacks: {
            title: (items) => (items.length ? truncateText(String(titles[items[0].dataIndex]), 44) : ""),
            label: (item) => formatTooltipLine(item, chart),
          },
        },
      },
    },
  });
}

function drawCharts(root) {
  root.querySelectorAll("canvas").forEach(drawChart);
}

// The markup of every view, decompressed on first use.
let viewsPromise;
function loadViews() {
  const bytes = Uint8Array.from(atob(document.getElementById("views").textContent), (text) => text.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function showView(index) {
  viewsPromise ??= loadViews();
  const markup = (await viewsPromise)[index];
  for (const canvas of viewElement.querySelectorAll("canvas")) Chart.getChart(canvas).destroy();
  viewElement.innerHTML = markup;
  drawCharts(viewElement);
  for (const button of document.querySelectorAll("#matches button")) {
    button.setAttribute("aria-pressed", Number(button.dataset.view) === index);
  }
  document.getElementById("finder").scrollIntoView();
}

// Shows the buttons whose name contains every word of `query`, exact matches first, and returns them.
function filterMatches(query) {
  const text = query.trim().toLowerCase();
  const buttons = [...document.querySelectorAll("#matches button")];
  const getName = (button) => button.textContent.toLowerCase();
  const isExact = (button) => getName(button) === text || getName(button).endsWith(` ${text}`);
  const matches = buttons.filter((button) => text.split(/\s+/).every((word) => getName(button).includes(word)));
  const shown = matches.toSorted((first, second) => isExact(second) - isExact(first)).slice(0, MAX_MATCHES);
  for (const button of buttons) {
    button.hidden = !shown.includes(button);
    button.style.order = shown.indexOf(button);
  }
  const hiddenCount = matches.length - shown.length;
  const status = hiddenCount ? `and ${hiddenCount.toLocaleString("en-US")} more` : "";
  document.getElementById("match-status").textContent = matches.length ? status : "No name in this page matches.";
  return shown;
}

drawCharts(document);
const searchInput = document.getElementById("search");
if (searchInput) {
  filterMatches("");
  searchInput.addEventListener("input", () => filterMatches(searchInput.value));
  searchInput.addEventListener("keydown", (event) => event.key === "Enter" && filterMatches(searchInput.value)[0]?.click());
  document.addEventListener("click", (event) => {
    const button = event.target.closest("button[data-view]");
    if (button) showView(Number(button.dataset.view));
  });
}

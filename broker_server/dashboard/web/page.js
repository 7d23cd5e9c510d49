// The entry point. A report renders its embedded data, and the live dashboard polls its server.

// The interval is long because a browser on the server's machine takes CPU time from the rounds.
const REFRESH_INTERVAL_MS = 5000;
const REQUEST_TIMEOUT_MS = 20000;
const initialData = JSON.parse(getElement("data").textContent);
const chartsView = new ChartsView();

/** Show the device table of the run that the user selects. */
function startReport() {
  const runSelector = getElement("run-selector");
  const tableView = new DeviceTableView(initialData, renderTable);

  function renderTable() {
    const [, table] = initialData.tables[runSelector.selectedIndex];
    tableView.render(tableView.selectPage(table));
  }

  runSelector.append(...initialData.tables.map(([label]) => createElement("option", {}, label)));
  runSelector.hidden = initialData.tables.length < 2;
  runSelector.onchange = () => tableView.updateQuery({ state: "", page: 0 });
  renderTable();
}

/** Show the embedded device table, and start polling `/view`. */
function startLiveDashboard() {
  const tableView = new DeviceTableView(initialData, refreshView);
  tableView.query.run = new URLSearchParams(location.search).get("run") ?? "";
  const renderedSections = {};
  let timerId = 0;
  let isRequestInFlight = false;
  let isRefreshQueued = false;
  let lastResponseTime = new Date();

  function renderView(view) {
    document.title = `${view.title} · fedge`;
    for (const [id, html] of Object.entries(view.sections)) {
      const section = getElement(id);
      if (renderedSections[id] === html || section.closest("details:not([open])")) continue;
      const focusedLink = section.contains(document.activeElement) && document.activeElement.href;
      section.innerHTML = html; // The server's template has escaped it.
      [...section.querySelectorAll("a")].find((link) => link.href === focusedLink)?.focus({ preventScroll: true });
      renderedSections[id] = html;
    }
    chartsView.render(view.charts);
    tableView.render(view.table);
  }

  /** Fetch and render the view. Return an error message, or an empty string on success. */
  async function loadView() {
    let view;
    try {
      const url = `view?${new URLSearchParams(tableView.query)}`;
      const response = await fetch(url, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
      if (response.status === 401) return "The token has changed. Reload the page.";
      if (!response.ok) return await response.text();
      view = await response.json();
    } catch {
      return "The server has stopped or is unreachable. “fedge status” and “fedge report” work without it.";
    }
    lastResponseTime = new Date();
    renderView(view);
    return "";
  }

  /** Load the view and schedule the next refresh. Requests never overlap, and a hidden tab makes none. */
  async function refreshView() {
    clearTimeout(timerId);
    isRefreshQueued = isRequestInFlight;
    if (isRequestInFlight || document.hidden) return;
    isRequestInFlight = true;
    const error = await loadView().finally(() => (isRequestInFlight = false));
    const banner = getElement("connection-error");
    setTextIfChanged(banner, error ? `${error} Last updated at ${lastResponseTime.toLocaleTimeString()}.` : "");
    banner.hidden = !error;
    timerId = setTimeout(refreshView, isRefreshQueued ? 0 : REFRESH_INTERVAL_MS);
  }

  tableView.render(initialData.table);
  document.addEventListener("visibilitychange", refreshView);
  for (const details of document.querySelectorAll("details")) details.ontoggle = refreshView;
  timerId = setTimeout(refreshView, REFRESH_INTERVAL_MS);
}

chartsView.render(initialData.charts);
if (initialData.live) startLiveDashboard();
else startReport();

// Renders the device table that device_table.py builds, and handles its controls.

/** Keeps the #devices element in sync with a table, and holds the user's query. */
class DeviceTableView {
  query = { search: "", state: "", page: 0, until: 0 };
  #expandedDevices = new Set();
  #table;
  #rowsPerPage;
  #visibleRounds;
  #onQueryChange;

  /** `onQueryChange` must call `render` with the table for the new `query`. */
  constructor({ rowsPerPage, visibleRounds }, onQueryChange) {
    this.#rowsPerPage = rowsPerPage;
    this.#visibleRounds = visibleRounds;
    this.#onQueryChange = onQueryChange;
    const searchInput = getElement("search");
    const lastRoundInput = getElement("last-round");
    searchInput.oninput = () => this.updateQuery({ search: searchInput.value, page: 0 });
    lastRoundInput.onchange = () => this.#scrollToRound(Math.round(lastRoundInput.valueAsNumber) || Infinity);
    getElement("previous-page").onclick = () => this.updateQuery({ page: this.#table.page - 1 });
    getElement("next-page").onclick = () => this.updateQuery({ page: this.#table.page + 1 });
    getElement("earlier-rounds").onclick = () => this.#scrollToRound(this.#lastRound - visibleRounds);
    getElement("later-rounds").onclick = () => this.#scrollToRound(this.#lastRound + visibleRounds);
    document.addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.target.matches("input")) return;
      event.preventDefault();
      searchInput.focus();
    });
  }

  /** Merge `changes` into `query`, and request the matching table. */
  updateQuery(changes) {
    Object.assign(this.query, changes);
    this.#onQueryChange();
  }

  /** Return the page of the full `table` that `query` selects. A report has no server to do this. */
  selectPage(table) {
    const { state, until } = this.query;
    const search = this.query.search.trim().toLowerCase();
    const matchesState = (row) => !state || state === row.state || (state === "awaited" && row.awaited);
    const matchesSearch = (row) =>
      [row.name, row.reason, row.reasonCode, row.error, row.version, ...row.models].some((text) =>
        text.toLowerCase().includes(search),
      );
    const matches = table.rows.filter((row) => matchesState(row) && matchesSearch(row));
    const lastPage = Math.floor(Math.max(matches.length - 1, 0) / this.#rowsPerPage);
    const page = Math.min(this.query.page, lastPage);
    const lastRound = Math.min(until || Infinity, table.finishedRounds);
    const firstRound = Math.max(lastRound - this.#visibleRounds + 1, table.firstRound);
    const firstCell = firstRound - table.firstRound;
    const rows = matches
      .slice(page * this.#rowsPerPage, (page + 1) * this.#rowsPerPage)
      .map((row) => ({ ...row, cells: row.cells.slice(firstCell, firstCell + this.#visibleRounds) }));
    return { ...table, rows, firstRound, page, matchCount: matches.length };
  }

  /** Show one page of a `table`, and keep the keyboard focus on the same button. */
  render(table) {
    this.#table = table;
    const focusedKey = document.activeElement.dataset?.key;
    const filterCounts = Object.entries(table.filterCounts);
    const filterButtons = filterCounts
      .filter(([state, count]) => count || state === this.query.state)
      .map(([state, count]) => this.#createFilterButton(state, count));
    patchChildren(getElement("filters"), filterButtons);
    patchChildren(getElement("rows"), table.rows.flatMap((row) => this.#createRows(row)));
    getElement("devices").classList.toggle("no-status", !filterCounts.length);
    getElement("devices").classList.toggle("no-models", !table.rows.some((row) => row.models.length));
    const buttons = [...getElement("devices").querySelectorAll("[data-key]")];
    buttons.find((button) => button.dataset.key === focusedKey)?.focus({ preventScroll: true });
    this.#renderPageControls();
    this.#renderRoundControls();
  }

  get #lastRound() {
    return Math.min(this.#table.firstRound + this.#visibleRounds - 1, this.#table.finishedRounds);
  }

  /** Make `round` the last visible round. From the latest round on, follow the run. */
  #scrollToRound(round) {
    this.updateQuery({ until: round >= this.#table.finishedRounds ? 0 : Math.max(round, 1) });
  }

  #renderPageControls() {
    const { page, rows, matchCount } = this.#table;
    const start = page * this.#rowsPerPage;
    const end = start + rows.length;
    const isPaginated = matchCount > this.#rowsPerPage;
    const range = isPaginated ? `${formatInteger(start + 1)} to ${formatInteger(end)} of ` : "";
    const noun = matchCount === 1 ? "device" : "devices";
    setTextIfChanged(getElement("match-count"), `${range}${formatInteger(matchCount)} ${noun}`);
    getElement("page-controls").hidden = !isPaginated;
    getElement("previous-page").disabled = page === 0;
    getElement("next-page").disabled = end >= matchCount;
  }

  #renderRoundControls() {
    const { firstRound, earliestRound, finishedRounds } = this.#table;
    const lastRoundInput = getElement("last-round");
    getElement("round-controls").hidden = finishedRounds === 0;
    getElement("first-round").textContent = firstRound;
    if (document.activeElement !== lastRoundInput) lastRoundInput.value = this.#lastRound;
    getElement("earlier-rounds").disabled = firstRound <= earliestRound;
    getElement("later-rounds").disabled = this.#lastRound >= finishedRounds;
  }

  #createFilterButton(state, count) {
    const attributes = { "aria-pressed": state === this.query.state, "data-key": `state ${state}` };
    const countLabel = createElement("b", {}, formatInteger(count));
    const button = createElement("button", attributes, `${state || "all"} `, countLabel);
    button.onclick = () => this.updateQuery({ state, page: 0 });
    return button;
  }

  /** Return the table row of a device, followed by its details row if it is expanded. */
  #createRows(row) {
    const { outcomes, firstRound } = this.#table;
    const isExpanded = this.#expandedDevices.has(row.name);
    const buttonAttributes = { "aria-expanded": isExpanded, "data-key": `device ${row.name}` };
    const nameButton = createElement("button", buttonAttributes, row.name);
    nameButton.onclick = () => {
      if (!this.#expandedDevices.delete(row.name)) this.#expandedDevices.add(row.name);
      this.render(this.#table);
    };
    const cells = row.cells.map((outcomeIndex, offset) => {
      const [kind, description] = outcomes[outcomeIndex];
      return createElement("i", { class: kind, title: `Round ${firstRound + offset}: ${description}` });
    });
    const stateNodes = [createElement("span", { class: `badge ${row.state}` }, row.state)];
    if (row.awaited) stateNodes.push(" ", createElement("span", { class: "badge" }, "awaited"));
    if (row.reason) stateNodes.push(" ", createElement("span", { class: "reason" }, row.reason));
    if (row.reasonCode) stateNodes.push(" ", createElement("code", { class: "reason-code" }, row.reasonCode));
    if (row.error) stateNodes.push(createElement("samp", { class: "device-error" }, row.error));
    const modelNodes = row.models.slice(0, 1);
    if (row.models.length > 1) modelNodes.push(" ", createElement("span", { class: "badge" }, `+${row.models.length - 1}`));
    const participations = row.participations === null ? "…" : formatInteger(row.participations);
    const tableRow = createElement(
      "tr",
      {},
      createElement("th", { scope: "row" }, nameButton),
      createElement("td", { class: "state" }, ...stateNodes),
      createElement("td", { class: "models" }, ...modelNodes),
      createElement("td", { class: "version" }, row.version),
      createElement("td", { class: "last-contact" }, row.lastContact),
      createElement("td", { class: "participations" }, participations),
      createElement("td", { class: "grid" }, createElement("div", { "aria-hidden": true }, ...cells)),
    );
    return isExpanded ? [tableRow, this.#createDetailsRow(row)] : [tableRow];
  }

  /** Return a row that lists the outcomes of `row` as text, merging consecutive equal outcomes. */
  #createDetailsRow(row) {
    const { outcomes, firstRound } = this.#table;
    const ranges = [];
    row.cells.forEach((outcomeIndex, offset) => {
      if (ranges.at(-1)?.outcomeIndex === outcomeIndex) ranges.at(-1).last++;
      else ranges.push({ outcomeIndex, first: firstRound + offset, last: firstRound + offset });
    });
    const lines = ranges.map(({ outcomeIndex, first, last }) => {
      const [, description] = outcomes[outcomeIndex];
      return first === last ? `Round ${first}: ${description}` : `Rounds ${first} to ${last}: ${description}`;
    });
    lines.unshift(...row.models.map((model) => `Holds the model of ${model}`));
    if (row.examples) lines.unshift(`${formatInteger(row.examples)} examples`);
    if (!lines.length) lines.push("No round has finished.");
    const list = createElement("ul", {}, ...lines.map((line) => createElement("li", {}, line)));
    return createElement("tr", { class: "details" }, createElement("td", { colspan: 7 }, list));
  }
}

/** Set the `text` of `element` only if it differs, so that a screen reader does not announce it again. */
function setTextIfChanged(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Replace only those children of `parent` that differ, so that selections and tooltips survive a refresh. */
function patchChildren(parent, children) {
  children.forEach((child, index) => {
    const oldChild = parent.children[index];
    if (!oldChild) parent.append(child);
    else if (!oldChild.isEqualNode(child)) oldChild.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}

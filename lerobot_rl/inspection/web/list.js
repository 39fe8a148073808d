"use strict";

const ROW_HEIGHTS = { plain: 34, withTask: 50 }; // pixels
const SPARE_ROWS = 12;

// The listed episodes, and the selection among them. Only the rows in view are in the document.
//
// An edit acts on the selection, so only the user moves that, and it is always listed. An answer from the server
// never reorders the rows, and one that no longer matches the filters stays for as long as it is selected.
class EpisodeList {
  shown = [];
  selected = new Set(); // of rows
  current = null; // the selected row whose episode is open
  #anchor = null; // where a range begins
  #ordered = [];
  #matches = () => true;
  #height = ROW_HEIGHTS.plain;

  constructor(table, saved, onSelect) {
    this.table = table;
    this.onSelect = onSelect;
    this.filters = new Filters(saved, (isSorted) => this.#rearrange(isSorted));
    byId("list").onscroll = () => this.#draw();
    new ResizeObserver(() => this.#draw()).observe(byId("list"));
    byId("rows").onclick = (event) => this.#click(event);
    byId("select-all").onclick = () => this.selectAll();
    byId("tick-all").onclick = () => (this.#isAllSelected() ? this.selectOne() : this.selectAll());
  }

  // After the table has changed.
  update(hasOtherRows) {
    const rows = [...this.table.rows.values()];
    const measures = this.table.measures;
    const hasInterventions = rows.some((row) => row.interventions > 0);
    this.filters.offerMeasures(hasInterventions ? ["interventions", ...measures] : [...measures, "interventions"]);
    const hasTasks = rows.some((row) => row.task);
    this.#height = hasTasks ? ROW_HEIGHTS.withTask : ROW_HEIGHTS.plain;
    byId("list").classList.toggle("with-tasks", hasTasks);
    byId("list").style.setProperty("--row", `${this.#height}px`);
    if (hasOtherRows) this.#sort(rows);
    this.#matches = this.filters.matcher(rows);
    const remaining = [...this.selected].filter((row) => this.table.rows.get(row.number) === row);
    this.#select(remaining, this.current);
  }

  // Opens an episode if it is listed, and else the first that is.
  open(number) {
    const row = this.table.rows.get(number);
    this.selectOne(row && this.#matches(row) ? row : (this.#ordered.find(this.#matches) ?? null));
  }

  selectOne(row = this.current) {
    this.#anchor = row;
    this.#select(row ? [row] : [], row);
    this.#reveal();
  }

  selectAll() {
    this.#select(this.#ordered.filter(this.#matches), this.current);
  }

  // Goes so many rows down, and selects that one or, with `extend`, all from the anchor to it.
  advance(rows, extend) {
    const wanted = this.shown.indexOf(this.current) + rows;
    const row = this.shown[Math.min(Math.max(wanted, 0), this.shown.length - 1)];
    if (!row) return;
    if (!extend) return this.selectOne(row);
    this.#select(this.#rangeTo(row), row);
    this.#reveal();
  }

  #click(event) {
    const row = this.table.rows.get(+event.target.closest("tr[data-number]")?.dataset.number);
    if (!row) return;
    const isTick = Boolean(event.target.closest(".tick"));
    const adds = event.ctrlKey || event.metaKey || isTick;
    if (event.shiftKey) return this.#select([...(adds ? this.selected : []), ...this.#rangeTo(row)], row);
    if (!adds) return this.selectOne(row);
    this.#anchor = row;
    if (!this.selected.has(row)) return this.#select([...this.selected, row], row);
    this.#select([...this.selected].filter((each) => each !== row), this.current);
  }

  #rangeTo(row) {
    if (!this.shown.includes(this.#anchor)) this.#anchor = this.current ?? row;
    const ends = [this.shown.indexOf(this.#anchor), this.shown.indexOf(row)];
    return this.shown.slice(Math.min(...ends), Math.max(...ends) + 1);
  }

  #select(rows, current) {
    this.selected = new Set(rows);
    this.current = this.selected.has(current) ? current : (rows[0] ?? null);
    this.shown = this.#ordered.filter((row) => this.#matches(row) || this.selected.has(row));
    const counts = `${grouped(this.shown.length)} of ${plural(this.table.rows.size, "episode")}`;
    setText("shown", this.selected.size > 1 ? `${counts} · ${grouped(this.selected.size)} selected` : counts);
    byId("tick-all").checked = this.#isAllSelected();
    byId("tick-all").indeterminate = this.selected.size > 1 && !this.#isAllSelected();
    byId("select-all").disabled = !this.shown.length;
    this.#draw();
    this.onSelect();
  }

  #isAllSelected() {
    return this.shown.length > 0 && this.selected.size === this.shown.length;
  }

  // A new order is shown from its top.
  #rearrange(isSorted) {
    const rows = [...this.table.rows.values()];
    for (const row of rows) row.rank = null;
    this.#sort(rows);
    this.#matches = this.filters.matcher(rows);
    const listed = [...this.selected].filter(this.#matches);
    byId("list").scrollTop = 0;
    if (listed.length) this.#select(listed, this.current);
    else this.open(null);
    if (!isSorted) this.#reveal();
  }

  // A row keeps its rank until the user sorts or filters again.
  #sort(rows) {
    const direction = this.filters.state.direction;
    for (const row of rows) row.rank ??= this.filters.rankOf(row);
    this.#ordered = rows.sort((a, b) => direction * (a.rank < b.rank ? -1 : +(a.rank > b.rank)));
  }

  #reveal() {
    const list = byId("list");
    const top = this.shown.indexOf(this.current) * this.#height;
    const lowest = top + this.#height + byId("head").offsetHeight - list.clientHeight;
    if (this.current) list.scrollTop = Math.min(Math.max(list.scrollTop, lowest), top);
    this.#draw();
  }

  // The elements are filled in place, so that a click whose press came before a redraw still arrives.
  #draw() {
    const list = byId("list");
    const body = byId("rows");
    const inView = Math.ceil(list.clientHeight / this.#height);
    const top = Math.min(Math.floor(list.scrollTop / this.#height), Math.max(this.shown.length - inView, 0));
    const first = Math.max(top - SPARE_ROWS, 0);
    const rows = this.shown.slice(first, top + inView + SPARE_ROWS);
    body.style.paddingTop = `${first * this.#height}px`;
    body.style.height = `${this.shown.length * this.#height}px`;
    const wanted = new Set(rows.map((row) => String(row.number)));
    for (const element of [...body.children]) if (!wanted.has(element.dataset.number)) element.remove();
    const elements = new Map([...body.children].map((element) => [+element.dataset.number, element]));
    rows.forEach((row, place) => {
      const element = elements.get(row.number) ?? this.#addRow(body, row);
      if (body.children[place] !== element) body.insertBefore(element, body.children[place]);
      this.#fillRow(element, row);
    });
  }

  #addRow(body, row) {
    const element = add(body, "tr", { "data-number": row.number });
    const cells = ["tick", "number", "outcome", "steps", "return", "measure", "flags", "task"];
    const [tick, , outcome] = cells.map((name) => add(element, "td", { class: name }));
    add(tick, "input", { type: "checkbox", tabindex: -1, "aria-label": `Select episode ${row.number}` });
    add(outcome, "span");
    return element;
  }

  #fillRow(element, row) {
    const [tick, number, outcome, steps, total, measure, flags, task] = element.children;
    element.className = ["dropped", "edited"].filter((mark) => row[mark]).join(" ");
    element.setAttribute("aria-selected", this.selected.has(row));
    element.setAttribute("aria-current", row === this.current);
    tick.firstChild.checked = this.selected.has(row);
    number.textContent = row.number;
    Object.assign(outcome.firstChild, { className: `end ${statusOf(row)}`, textContent: statusOf(row) });
    steps.textContent = row.steps;
    total.textContent = brief(row.return);
    measure.textContent = measureText(row, this.filters.state.measure);
    Object.assign(flags, { textContent: row.flags.join(", "), title: row.why });
    Object.assign(task, { textContent: row.task, title: row.task });
  }
}

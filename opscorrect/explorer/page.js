"use strict";
// Names come from the user's tables, so they enter the document only as text nodes.

const PAGE_ROW_COUNT = 10;
const MERGE = -1;
const NON_HIT_COLOR = "#b4bcc4";
const HIT_COLOR = "#00629a";
const MAP_LABEL_LENGTH = 18;

const getElement = (id) => document.getElementById(id);
const content = JSON.parse(getElement("content-data").textContent);
const images = JSON.parse(getElement("image-data").textContent);
const { columns, terms } = content;
const cropReader = images && new CropReader(images);
const geneMap = new GeneMap(getElement("map"), selectGene);
const allRows = [...columns.gene.keys()];
const hasQValues = Boolean(columns.q_value?.some((value) => value !== null));
const collator = new Intl.Collator("en", { numeric: true });
const state = { classRows: [], tableRows: [], page: 0, row: 0, sortKey: "gene", sortSign: 1, channel: 0, imageRequest: 0 };

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const setText = (id, text) => { getElement(id).textContent = text; };
const capitalizeText = (text) => text[0].toUpperCase() + text.slice(1);
const formatCount = (value) => value?.toLocaleString("en") ?? "–";
const formatDecimal = (value) => value?.toFixed(2) ?? "–";
const formatIntensity = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const formatProbability = (value) => (value !== null && value < 0.001 ? value.toExponential(1) : value?.toPrecision(2) ?? "–");
const getClusterName = (row) => content.cluster_names[columns.cluster[row]] ?? "";
const getClusterColor = (label) => content.cluster_colors[label % content.cluster_colors.length];

function createSwatch(label) {
  return createElement("span", { className: "swatch", style: `background: ${getClusterColor(label)}` });
}

const STATISTICS = [
  { key: "effect", label: "Effect", format: formatDecimal, sortSign: -1, help: "In standard deviations between cells" },
  { key: "p_value", label: "p", format: formatProbability, sortSign: 1, isOptional: hasQValues },
  { key: "q_value", label: "q", format: formatProbability, sortSign: 1 },
  { key: "penetrance", label: "Penetrance", format: formatDecimal, sortSign: -1, isOptional: true, help: "The estimated fraction of cells that respond" },
  { key: "n_cells", label: "Cells", format: formatCount, sortSign: -1, isOptional: true },
].filter(({ key }) => columns[key]?.some((value) => value !== null));
const TABLE_COLUMNS = [
  { key: "gene", label: capitalizeText(terms.target), sortSign: 1 },
  ...STATISTICS,
  ...(columns.cluster.some((label) => label >= 0) ? [{ key: "cluster", label: "Cluster", sortSign: 1 }] : []),
];

// The table

/** Compare two rows by `key`. Missing values come last in both directions, and ties go to the larger effect. */
function compareRows(first, second, key, sign) {
  if (key === "gene") return sign * collator.compare(columns.gene[first], columns.gene[second]);
  const values = [first, second].map((row) => (key === "cluster" && columns.cluster[row] < 0 ? null : columns[key][row]));
  const order = values.includes(null) ? (values[0] === null) - (values[1] === null) : sign * (values[0] - values[1]);
  return order || (columns.effect?.[second] ?? 0) - (columns.effect?.[first] ?? 0);
}

/** Rank how well `row` matches `query`: 0 for its exact name, up to 3 for its annotations, or -1 for no match. */
function rankMatch(row, query) {
  const name = columns.gene[row].toLowerCase();
  const annotations = `${getClusterName(row).replace(/^\d+(: \S+ in )?/, "")}\n${columns.channels?.[row] ?? ""}`.toLowerCase();
  return [name === query, name.startsWith(query), name.includes(query), annotations.includes(query)].indexOf(true);
}

function updateTableRows() {
  const query = getElement("search").value.trim().toLowerCase();
  const showsHitsOnly = getElement("hits-only").checked && !query;
  const ranks = new Map(state.classRows.map((row) => [row, query ? rankMatch(row, query) : 0]));
  state.tableRows = state.classRows
    .filter((row) => ranks.get(row) >= 0 && (!showsHitsOnly || columns.is_hit[row]))
    .sort((first, second) => ranks.get(first) - ranks.get(second) || compareRows(first, second, state.sortKey, state.sortSign));
  setText("table-heading", query ? "Search results" : showsHitsOnly ? "Hits" : `All ${terms.targets}`);
  getElement("hits-label").hidden = Boolean(query) || !state.classRows.some((row) => columns.is_hit[row]);
  getElement("gene-table").querySelectorAll("th").forEach((header, index) => {
    const direction = state.sortSign > 0 ? "ascending" : "descending";
    header.ariaSort = TABLE_COLUMNS[index].key === state.sortKey ? direction : null;
  });
  showPage(0);
}

function createTableCell(row, { key, format, isOptional }) {
  const cell = createElement("td", { className: isOptional ? "optional" : "" });
  if (key === "gene") cell.append(createElement("button", { type: "button" }, columns.gene[row]));
  else if (key !== "cluster") cell.append(format(columns[key][row]));
  else if (columns.cluster[row] >= 0) cell.append(String(columns.cluster[row]), createSwatch(columns.cluster[row]));
  return cell;
}

function showPage(page) {
  const total = state.tableRows.length;
  const lastPage = Math.max(0, Math.ceil(total / PAGE_ROW_COUNT) - 1);
  state.page = Math.min(lastPage, Math.max(0, page));
  const start = state.page * PAGE_ROW_COUNT;
  const rows = state.tableRows.slice(start, start + PAGE_ROW_COUNT);
  getElement("gene-table").tBodies[0].replaceChildren(...rows.map((row) => createElement(
    "tr", { geneRow: row, onclick: () => openGene(row) }, ...TABLE_COLUMNS.map((column) => createTableCell(row, column)),
  )));
  const range = `${formatCount(start + 1)}–${formatCount(start + rows.length)} of ${formatCount(total)}`;
  setText("page-status", total ? range : `No ${terms.target} matches.`);
  getElement("previous-page").ariaDisabled = state.page === 0;
  getElement("next-page").ariaDisabled = state.page === lastPage;
  markSelectedRow();
}

function markSelectedRow() {
  for (const row of getElement("gene-table").tBodies[0].rows) row.ariaCurrent = row.geneRow === state.row;
}

/** Focus the table row at `index` of all pages, and show its gene. */
function focusTableRow(index) {
  if (index < 0 || index >= state.tableRows.length) return;
  showPage(Math.floor(index / PAGE_ROW_COUNT));
  getElement("gene-table").tBodies[0].rows[index % PAGE_ROW_COUNT].querySelector("button").focus();
  selectGene(state.tableRows[index]);
}

function sortTable({ key, sortSign }) {
  state.sortSign = state.sortKey === key ? -state.sortSign : sortSign;
  state.sortKey = key;
  updateTableRows();
}

// The details of one gene

/** Select `row`, and scroll to its details if they are out of view, as they are on a phone. */
function openGene(row) {
  selectGene(row);
  const { top } = getElement("details").getBoundingClientRect();
  if (top < 0 || top > getElement("table-panel").getBoundingClientRect().bottom) getElement("details").scrollIntoView();
}

function selectGene(row) {
  state.row = row;
  setText("gene-name", columns.gene[row]);
  const badges = [];
  if (content.by) badges.push([columns.class[row]]);
  if (hasQValues) badges.push([columns.is_hit[row] ? "Hit" : columns.q_value[row] === null ? "Not tested" : "Not a hit"]);
  if (columns.one_guide?.[row]) badges.push([`Effect comes from one ${terms.guide}`]);
  if (columns.cluster[row] >= 0) badges.push([`Cluster ${getClusterName(row)}`, createSwatch(columns.cluster[row])]);
  getElement("badges").replaceChildren(...badges.map((children) => createElement("span", {}, ...children)));
  getElement("statistics").replaceChildren(...STATISTICS.map(({ key, label, format, help }) => createElement(
    "div", { title: help ?? "" }, createElement("dt", {}, label), createElement("dd", {}, format(columns[key][row])),
  )));
  showNeighbors(row);
  if (columns.moved) showMeasurements(row);
  if (columns.guides) showGuides(row);
  if (images) showCells();
  markSelectedRow();
  geneMap.selectRow(row, columns.neighbors[row].map(([neighbor]) => neighbor));
}

function showNeighbors(row) {
  getElement("neighbors").replaceChildren(...columns.neighbors[row].map(([neighbor, cosine]) => {
    const onclick = () => {
      openGene(neighbor);
      getElement("details").focus({ preventScroll: true });
    };
    const button = createElement("button", { type: "button", onclick }, columns.gene[neighbor]);
    return createElement("li", {}, button, createElement("span", {}, formatDecimal(cosine)));
  }));
}

function showMeasurements(row) {
  const shifts = columns.moved[row];
  const maxShift = Math.max(...shifts.map(([, shift]) => Math.abs(shift)));
  const lines = shifts.map(([name, shift]) => createElement(
    "div",
    { className: "shift" },
    createElement("span", {}, ...name.split(/(?<=_)/).flatMap((word) => [word, createElement("wbr")])),
    createElement("span", { className: shift < 0 ? "bar negative" : "bar", style: `width: ${(100 * Math.abs(shift)) / maxShift}%` }),
    createElement("span", {}, (shift < 0 ? "" : "+") + formatDecimal(shift)),
  ));
  const emptyNote = hasQValues && !columns.is_hit[row] ? "These are listed for hits." : "No single measurement exceeds its noise.";
  const channels = columns.channels[row] && ` Channels: ${columns.channels[row]}.`;
  const note = shifts.length ? `The largest shifts, in standard deviations between cells.${channels}` : emptyNote;
  getElement("moved").replaceChildren(...lines, createElement("p", { className: "note" }, note));
}

function showGuides(row) {
  const createRow = (tag, texts) => createElement("tr", {}, ...texts.map((text) => createElement(tag, {}, text)));
  const rows = columns.guides[row].map(([name, cellCount, effect, pValue, isOutlier]) => createRow("td", [
    (name || "Unnamed") + (isOutlier ? " (outlier)" : ""), formatCount(cellCount), formatDecimal(effect), formatProbability(pValue),
  ]));
  getElement("guides").replaceChildren(createElement("table", {}, createRow("th", ["Name", "Cells", "Effect", "p"]), ...rows));
}

// Cells

async function showCells() {
  const { row, channel } = state;
  const request = ++state.imageRequest;
  const showsResponders = getElement("responders").checked && Boolean(images.responders[row]);
  const gallery = (showsResponders ? images.responders : images.random)[row];
  getElement("responders-label").hidden = !images.responders[row];
  getElement("galleries").hidden = !gallery;
  for (const button of getElement("channels").children) button.ariaPressed = button.channel === channel;
  if (!gallery) return setText("image-note", `This ${terms.target} has no images, to keep the page under 50 MB.`);

  const [cellIndices, controlIndices, matchLevels] = gallery;
  getElement("galleries").ariaBusy = true;
  const [cells, controls] = await Promise.all([cellIndices, controlIndices].map(
    (indices) => Promise.all(indices.filter((index) => index >= 0).map((index) => cropReader.readCrop(index))),
  ));
  if (request !== state.imageRequest) return;
  const mergedColors = CropReader.MERGE_COLORS.slice(0, images.channels.length);
  const layers = (channel === MERGE ? mergedColors : [["", [1, 1, 1]]]).map(([colorName, color], index) => {
    const layerChannel = channel === MERGE ? index : channel;
    return { channel: layerChannel, colorName, color, range: cropReader.computeRange([...cells, ...controls], layerChannel) };
  });
  const levels = [...new Set(matchLevels.filter((_, index) => controlIndices[index] >= 0))].sort();
  const controlCaption = `Controls from ${levels.map((level) => images.level_names[level]).join(", or ")}`;
  setText("gene-caption", `${columns.gene[row]}: random ${showsResponders ? "responders" : "cells"}`);
  setText("control-caption", controls.length ? controlCaption : "There are no control cells");
  showGallery("gene-cells", cells, layers, `Cell of ${columns.gene[row]}`);
  showGallery("control-cells", controls, layers, "Control cell");
  setText("image-note", describeImages(layers, showsResponders));
  getElement("galleries").ariaBusy = false;
}

function showGallery(id, crops, layers, description) {
  const tiles = crops.map((crop) => createElement(
    "div", { className: "crop", role: "img", ariaLabel: description }, cropReader.drawCrop(crop, layers),
  ));
  const style = `width: ${(100 * images.scale_bar.fraction) / images.field_fraction}%`;
  tiles[0]?.append(createElement("span", { className: "scale-bar", style }, images.scale_bar.label));
  getElement(id).replaceChildren(...tiles);
}

function describeImages(layers, showsResponders) {
  const ranges = layers.map(({ channel, colorName, range }) => (
    `${images.channels[channel]}${colorName && ` (${colorName})`} ${range.map(formatIntensity).join(" to ")}`
  ));
  const sentences = [`Both sides share one linear intensity scale: ${ranges.join("; ")}.`];
  if (showsResponders) sentences.push("Responders overstate the average effect.");
  if (images.is_lossy) sentences.push("The images are JPEG-compressed.");
  if (images.bin_size > 1) sentences.push(`Pixels are binned ${images.bin_size} × ${images.bin_size}.`);
  return sentences.join(" ");
}

function selectChannel(channel) {
  state.channel = channel;
  showCells();
}

// The page

function selectClass(name) {
  const previousGene = state.classRows.length ? columns.gene[state.row] : undefined;
  const rankKey = columns.effect ? "effect" : "gene";
  state.classRows = allRows
    .filter((row) => columns.class[row] === name)
    .sort((first, second) => columns.is_hit[second] - columns.is_hit[first] || compareRows(first, second, rankKey, columns.effect ? -1 : 1));
  const hitCount = state.classRows.filter((row) => columns.is_hit[row]).length;
  const total = `${formatCount(state.classRows.length)} ${terms.targets}`;
  setText("summary", hasQValues ? `${formatCount(hitCount)} of ${total} are hits, at q < ${content.hit_level}` : total);
  getElement("hits-only").checked = hitCount > 0;
  showMap();
  updateTableRows();
  selectGene(state.classRows.find((row) => columns.gene[row] === previousGene) ?? state.tableRows[0] ?? state.classRows[0]);
}

function showMap() {
  const rows = state.classRows.filter((row) => columns.x[row] !== null);
  geneMap.setPoints(rows.map((row) => {
    const gene = columns.gene[row];
    const label = gene.length > MAP_LABEL_LENGTH ? `${gene.slice(0, MAP_LABEL_LENGTH - 1)}…` : gene;
    const color = getClusterColor(columns.cluster[row]) ?? (columns.is_hit[row] ? HIT_COLOR : NON_HIT_COLOR);
    return { row, x: columns.x[row], y: columns.y[row], color, label };
  }));
  const description = rows.some((row) => columns.cluster[row] >= 0)
    ? `The ${formatCount(rows.length)} clustered ${terms.targets}, colored by cluster.`
    : `There are too few hits to cluster, so all ${terms.targets} are shown, with any hits in blue.`;
  setText("map-note", `${description} Rings mark the chosen one and its nearest ${terms.targets}. Long distances have little meaning.`);
}

function initializeLabels() {
  const placeholder = `Search ${terms.targets}`;
  Object.assign(getElement("search"), { placeholder, ariaLabel: placeholder });
  setText("map-heading", `${capitalizeText(terms.target)} map`);
  setText("neighbors-heading", `Nearest ${terms.targets}, by cosine`);
  setText("guides-heading", capitalizeText(terms.guides));
  getElement("notes").append(...content.notes.map((note) => createElement("li", {}, note)));
  getElement("moved-section").hidden = !columns.moved;
  getElement("guides-section").hidden = !columns.guides;
  getElement("warning").hidden = !content.warning;
  setText("warning", content.warning);
}

function initializeControls() {
  getElement("gene-table").tHead.rows[0].append(...TABLE_COLUMNS.map((column) => createElement(
    "th",
    { scope: "col", className: column.isOptional ? "optional" : "", title: column.help ?? "" },
    createElement("button", { type: "button", onclick: () => sortTable(column) }, column.label),
  )));
  getElement("gene-table").tBodies[0].onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    focusTableRow(state.tableRows.indexOf(event.target.closest("tr").geneRow) + step);
  };
  getElement("search").oninput = updateTableRows;
  getElement("search").onkeydown = (event) => {
    if (event.key !== "ArrowDown") return;
    event.preventDefault();
    focusTableRow(0);
  };
  getElement("search-form").onsubmit = (event) => {
    event.preventDefault();
    if (state.tableRows.length) openGene(state.tableRows[0]);
  };
  getElement("hits-only").onchange = updateTableRows;
  getElement("previous-page").onclick = () => showPage(state.page - 1);
  getElement("next-page").onclick = () => showPage(state.page + 1);
  getElement("zoom-in").onclick = () => geneMap.multiplyZoom(2);
  getElement("zoom-out").onclick = () => geneMap.multiplyZoom(0.5);
  getElement("class-select").onchange = (event) => selectClass(event.target.value);
  getElement("responders").onchange = showCells;
  if (!images) return;
  const options = [...images.channels.entries(), ...(images.channels.length > 1 ? [[MERGE, "Merge"]] : [])];
  getElement("channels").append(...options.map(([channel, name]) => createElement(
    "button", { type: "button", channel, onclick: () => selectChannel(channel) }, name,
  )));
  getElement("cells-section").hidden = false;
}

initializeLabels();
initializeControls();
const classNames = [...new Set(columns.class)].sort(collator.compare);
getElement("class-select").append(...classNames.map((name) => new Option(name, name)));
getElement("class-label").hidden = !content.by;
setText("class-name", content.by);
state.sortKey = ["q_value", "p_value"].find((key) => STATISTICS.some((column) => column.key === key)) ?? "gene";
selectClass(classNames[0]);

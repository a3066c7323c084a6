// The list of answers. Text from the file is only ever appended as a string, never parsed as HTML.
const PAGE = 50;
const byId = (id) => document.getElementById(id);

function unpack(id) {
  const text = atob(byId(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  byId(id).remove();
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

const { names, correct, rows } = await unpack("data").json();
const values = new Float32Array(await unpack("scores").arrayBuffer());
const column = (score) => values.subarray(score * rows.length, (score + 1) * rows.length);

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children.filter(Boolean));
  return node;
}

// `bdi` keeps right-to-left marks in one text from reordering its neighbours.
const text = (string) => (string ? element("bdi", "", string) : element("span", "absent", "empty"));
const joined = (nodes) => nodes.flatMap((node, i) => (i ? [" · ", node] : [node]));
const number = (value) => (Number.isNaN(value) ? "missing" : String(Number(value.toPrecision(3))));

function shaded(piece, doubt, title) {
  const node = element("span", piece ? "shaded" : "shaded absent end", piece || "end");
  node.style.setProperty("--doubt", doubt ?? 0);
  return Object.assign(node, { title });
}

function tokens(row) {
  const pieces = row.tokens.map(([piece, p], i) =>
    shaded(i ? piece : piece.trimStart() || piece, p === null ? null : 1 - p, `probability ${p ?? "unknown"}`),
  );
  return element("bdi", "", ...pieces);
}

// One box for each meaning, or without meanings for each distinct text, the largest first.
function samples(row) {
  const keys = row.meanings?.length === row.samples.length ? row.meanings : row.samples;
  const groups = [...Map.groupBy(row.samples, (_, i) => keys[i]).values()];
  const boxes = groups.sort((a, b) => b.length - a.length).map((group) => {
    const wordings = joined([...new Set(group)].map(text));
    return element("span", "meaning", element("b", "", `${group.length}×`), ...wordings);
  });
  return element("div", "meanings", ...boxes);
}

function details(row, index) {
  const scores = names.map((name, score) =>
    element("p", "", text(name), ` ${number(column(score)[index])}`),
  );
  return element(
    "details",
    "quiet",
    element("summary", "", row.context ? "Context and scores" : "Scores"),
    row.id && element("p", "", "id ", text(row.id)),
    row.context && element("p", "", text(row.context)),
    element("div", "values", ...scores),
    ...(row.notes ?? []).map((note) => element("p", "", text(note))),
  );
}

function card(index) {
  const row = rows[index];
  const mark = correct[index] ? "right" : "wrong";
  // Tokens need not spell the answer: they may split a character, or end in a stop string.
  const spelled = row.tokens?.map(([piece]) => piece).join("").trim() === (row.answer ?? "");
  const accepted = (row.accepted ?? []).map(text);
  const others = accepted.splice(5).length;
  const claims = (row.claims ?? []).map(([claim, doubt]) =>
    element("p", "quiet", `doubt ${doubt ?? "missing"} `, element("bdi", "", shaded(claim, doubt, ""))),
  );
  const side = element(
    "div",
    "",
    element("p", mark, mark),
    element("p", "", number(column(byId("score").selectedIndex)[index])),
    ...(row.flags ?? []).map((flag) => element("p", "quiet", flag)),
  );
  const main = element(
    "div",
    "",
    element("p", "", text(row.question ?? row.id ?? `Row ${index + 1}`)),
    element(
      "p",
      "",
      element("span", "answer", spelled ? tokens(row) : (row.answer || row.question) && text(row.answer)),
      accepted.length && element("span", "quiet", "accepted: ", ...joined(accepted), others && ` and ${others} more`),
    ),
    row.tokens && !spelled && element("p", "quiet", "tokens: ", tokens(row)),
    ...claims,
    row.samples && samples(row),
    details(row, index),
  );
  return element("li", "", side, main);
}

let sorted, found, haystacks;

function sort() {
  const scores = column(byId("score").selectedIndex);
  const doubt = scores.map((value) => (Number.isNaN(value) ? Infinity : value));
  const rising = (a, b) => (doubt[a] > doubt[b]) - (doubt[a] < doubt[b]);
  const orders = {
    errors: (a, b) => correct[a] - correct[b] || rising(a, b),
    doubted: (a, b) => correct[b] - correct[a] || rising(b, a),
    uncertain: (a, b) => rising(b, a),
    file: (a, b) => a - b,
  };
  sorted = [...rows.keys()].sort(orders[byId("order").value]);
  search();
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  if (words.length) {
    haystacks ??= rows.map((row) =>
      [row.id, row.question, row.answer, row.accepted, row.samples].flat().join("\n").toLowerCase(),
    );
  }
  found = sorted.filter((index) => words.every((word) => haystacks[index].includes(word)));
  byId("list").replaceChildren();
  showMore();
}

function showMore() {
  const start = byId("list").childElementCount;
  byId("list").append(...found.slice(start, start + PAGE).map(card));
  byId("more").hidden = start + PAGE >= found.length;
  byId("count").textContent = `${found.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} answers. ${legend}`;
}

const has = (part) => rows.some((row) => row[part]);
const legend = [
  has("tokens") && "A darker token was less probable.",
  has("samples") && `Grey boxes are the samples, grouped by ${has("meanings") ? "meaning" : "text"}.`,
].filter(Boolean).join(" ");

byId("score").append(...names.map((name) => new Option(name)));
byId("score").onchange = byId("order").onchange = sort;
byId("search").oninput = search;
byId("more").onclick = showMore;
sort();

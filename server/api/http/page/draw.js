// Numbers, tables and charts. Every string goes into the page as a text node.

export function element(tag, attributes = {}, ...children) {
  const svg = ["svg", "line", "text", "polyline"].includes(tag);
  const made = svg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function scaled(value, base, units) {
  const power = Math.min(Math.max(Math.floor(Math.log(value) / Math.log(base)), 0), units.length - 1);
  return `${Number((value / base ** power).toPrecision(3))}${units[power]}`;
}

export const count = (value) => Number(value).toLocaleString("en-US");
export const rate = (value) => scaled(value, 1000, ["", "k", "M"]);
export const bytes = (value) => scaled(Number(value), 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
export const duration = (seconds) =>
  seconds < 120 ? scaled(seconds * 1e6, 1000, [" µs", " ms", " s"]) : scaled(seconds / 60, 60, [" min", " h"]);
export const bar = (value, max, text) => element("span", {}, element("progress", { value, max: max || 1 }), text);

// A heading that ends in # is that of a column of numbers.
export function table(id, headings, rows, empty) {
  const row = (tag, cells) =>
    element("tr", {}, ...cells.map((cell, i) => element(tag, { class: headings[i].endsWith("#") ? "number" : "" }, cell)));
  const lines = rows.length
    ? [row("th", headings.map((heading) => heading.replace("#", ""))), ...rows.map((cells) => row("td", cells))]
    : [element("caption", { class: "quiet" }, empty)];
  document.getElementById(id).replaceChildren(...lines);
}

// Each point has a time in seconds, and a value under each of the names.
export function chart(id, points, names, format) {
  const [left, right, top, bottom] = [52, 338, 8, 104];
  const now = points.at(-1)?.time ?? 0;
  const span = Math.max(now - (points[0]?.time ?? 0), 10);
  const highest = Math.max(0, ...points.flatMap((point) => names.map((name) => point[name]))) * 1.1;
  const y = (value) => bottom - (value / (highest || 1)) * (bottom - top);
  const svg = element("svg", { viewBox: "0 0 340 122", role: "img", "aria-label": names.join(" and ") });
  for (const value of highest ? [0, highest / 2, highest] : [0]) {
    svg.append(
      element("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
      element("text", { x: left - 6, y: y(value) + 3, "text-anchor": "end" }, value ? format(value) : "0"),
    );
  }
  svg.append(
    element("text", { x: left, y: 118 }, `${duration(Math.round(span))} ago`),
    element("text", { x: right, y: 118, "text-anchor": "end" }, "now"),
  );
  const legend = element("div", { class: "legend" });
  names.forEach((name, i) => {
    const path = points.map((point) => `${right - ((now - point.time) / span) * (right - left)},${y(point[name])}`);
    svg.append(element("polyline", { class: `series${i}`, points: path.join(" ") }));
    const latest = points.length ? format(points.at(-1)[name]) : "–";
    legend.append(element("span", { class: `series${i}` }, `${latest} `, element("small", {}, name)));
  });
  const figure = document.getElementById(id);
  figure.replaceChildren(figure.firstElementChild, legend, svg);
}

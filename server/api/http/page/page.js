// Shows the ClusterOverview of proto/admin.proto, once a second.

import { bar, bytes, chart, count, duration, element, rate, table } from "./draw.js";

const KEPT_POINTS = 300;
const picker = document.getElementById("job");
// By job: the counters last seen, and the charts' points.
const histories = new Map();
let cluster = { shards: [] };

const sum = (items, value) => items.reduce((total, item) => total + Number(value(item)), 0);
const ago = (micros) => `${duration(Math.max(Math.round(Date.now() / 1e3 - micros / 1e6), 1))} ago`;
const share = (shard, name) => shard.jobs.find((job) => job.name === name);
const shares = (name) => cluster.shards.map((shard) => share(shard, name)).filter(Boolean);

// Interpolates within the bucket, as Prometheus does.
function quantile(bounds, counts, fraction) {
  let wanted = fraction * sum(counts, (count) => count);
  for (const [i, count] of counts.entries()) {
    const [low, high] = [bounds[i - 1] ?? 0, bounds[i] ?? bounds.at(-1)];
    if (count > 0 && wanted <= count) return low + ((high - low) * wanted) / count;
    wanted -= count;
  }
  return 0;
}

function record(name) {
  const traffic = shares(name).map((job) => job.traffic);
  const { bounds, counts } = traffic[0].push_seconds;
  const now = {
    time: performance.now() / 1e3,
    shards: traffic.length,
    // Every shard sees every push.
    pushes: Number(traffic[0].pushes),
    in: sum(traffic, (t) => t.bytes_in),
    out: sum(traffic, (t) => t.bytes_out),
    buckets: counts.map((_, i) => sum(traffic, (t) => Number(t.push_seconds.counts[i]) + Number(t.pull_seconds.counts[i]))),
  };
  const { last, points } = histories.get(name) ?? { points: [] };
  if (last?.shards === now.shards) {
    const speed = (key) => Math.max(now[key] - last[key], 0) / (now.time - last.time);
    const added = now.buckets.map((count, i) => Math.max(count - last.buckets[i], 0));
    const [median, p99] = [0.5, 0.99].map((fraction) => quantile(bounds, added, fraction));
    points.push({ time: now.time, pushes: speed("pushes"), in: speed("in"), out: speed("out"), median, p99 });
  }
  histories.set(name, { last: now, points: points.slice(-KEPT_POINTS) });
}

function standby(seat) {
  const stage = { SEEDING: " (being seeded)", SYNCED: " (copying snapshots)", READY: "" }[seat.stage];
  return element("span", { class: seat.stage === "SEEDING" ? "bad" : "good" }, seat.standby ? seat.standby.address + stage : "none");
}

function describePool({ map, spares }) {
  const addresses = (processes) => processes.map((process) => process.address).join(", ");
  const joining = map.seats.slice(map.placement?.shards).map((seat) => seat.primary);
  return `Spares: ${addresses(spares) || "none"}. Takeovers: ${map.promotions}.${joining.length ? ` New shards: ${addresses(joining)}.` : ""}`;
}

function describeResize({ map, slots_moving }) {
  const [done, total] = ["work_done", "work_total"].map((key) => sum(cluster.shards, (shard) => shard.status[key]));
  const progress = total ? `, ${Math.floor((100 * done) / total)}% of this stage done` : "";
  return `Resizing from ${map.placement.shards} shards to ${map.resize.target.shards}: ${slots_moving} slots are moving${progress}`;
}

function showShards(name) {
  document.getElementById("pool").textContent = cluster.pool ? describePool(cluster.pool) : "";
  const mean = sum(shares(name), (job) => job.bytes) / shares(name).length;
  const rows = cluster.shards.map((shard) => {
    const { status } = shard;
    const job = share(shard, name);
    const serving = status.state === "SERVING";
    const state = `${status.state.toLowerCase()}${status.detail && `: ${status.detail}`}`;
    const limit = Number(status.memory_limit_bytes);
    return [
      `${status.shard}${status.shard ? "" : " (leader)"}`,
      status.shards[status.shard],
      element("span", { class: serving ? "good" : "bad" }, state),
      ...(cluster.pool ? [standby(cluster.pool.map.seats[status.shard])] : []),
      limit ? bar(status.memory_bytes, limit, `${bytes(status.memory_bytes)} of ${bytes(limit)}`) : "",
      job ? bytes(job.bytes) : "",
      job && mean ? `${Math.round((100 * job.bytes) / mean)}%` : "",
      job ? count(job.rows) : "",
    ];
  });
  table("shards", ["Shard", "Address", "State", ...(cluster.pool ? ["Standby"] : []), "Memory", "This job#", "Of an even share#", "Rows#"], rows, "");
}

function showTrainers(trainers) {
  const worst = Math.max(4, ...trainers.map((trainer) => Number(trainer.lag)));
  const rows = trainers.map((trainer) => [
    trainer.name || trainer.trainer,
    `${trainer.rank ?? "–"}`,
    trainer.state === "FREE" ? "asynchronous" : trainer.state.toLowerCase(),
    bar(trainer.lag, worst, count(trainer.lag)),
    count(trainer.step),
    `${trainer.silent_seconds.toFixed(1)} s ago`,
  ]);
  table("trainers", ["Trainer", "Rank#", "State", "Lag", "Pushes#", "Last heard#"], rows, "No trainer has pushed in the last minute.");
}

function showTensors(jobs) {
  const byName = Map.groupBy(jobs.flatMap((job) => job.tensors), (info) => info.definition.name);
  const rows = [...byName].map(([name, infos]) => {
    const { definition, step } = infos[0];
    const rule = Object.keys(definition.optimizer ?? {})[0] ?? "none";
    return [
      element("span", { class: infos.some((info) => info.lost) ? "bad" : "" }, name),
      `${definition.type.toLowerCase()} [${(definition.dim ? ["*", definition.dim] : definition.shape).join(", ")}]`,
      definition.shares ? `shares ${definition.shares}` : rule,
      (definition.mode?.kind ?? "async").toLowerCase(),
      count(step),
      definition.dim ? count(sum(infos, (info) => info.rows)) : "",
      bytes(sum(infos, (info) => info.bytes)),
    ];
  });
  const unlisted = (jobs[0]?.status.tensors ?? 0) - rows.length;
  if (unlisted > 0) rows.push([`and ${count(unlisted)} more, which paramctl ls lists`]);
  table("tensors", ["Name", "Shape", "Optimizer", "Mode", "Step#", "Rows#", "Memory#"], rows, "There are none yet.");
}

function showSnapshots(snapshots) {
  const rows = snapshots.toReversed().map((snapshot) => [
    snapshot.name,
    snapshot.automatic ? "automatic" : "named",
    ago(snapshot.unix_micros),
    count(snapshot.step),
    bytes(sum(snapshot.parts, (part) => part.bytes)),
  ]);
  table("snapshots", ["Name", "Kind", "Taken#", "Step#", "Size#"], rows, "There are none yet.");
}

function showAlerts(jobs) {
  const status = jobs[0]?.status;
  const lost = [...new Set(jobs.flatMap((job) => job.status.lost))];
  const pool = cluster.pool;
  const problems = cluster.shards.flatMap((shard) => shard.status.problems);
  const bad = [
    status?.loss?.description && `Pushes were lost ${ago(status.loss.unix_micros)}: ${status.loss.description}`,
    lost.length && `Data is lost until it is restored, assigned or removed: ${lost.join(", ")}`,
    ...problems.map((problem) => `${problem.address}: ${problem.description}`),
    ...(pool?.spares ?? []).map((spare) => spare.disk_error && `${spare.address}: ${spare.disk_error}`),
  ];
  const waits = (status?.waits ?? []).filter((wait) => wait.seconds > 2);
  document.getElementById("alerts").replaceChildren(
    ...bad.filter(Boolean).map((text) => element("p", { class: "alert bad" }, text)),
    ...(cluster.pool?.map.resize ? [element("p", { class: "alert" }, describeResize(cluster.pool))] : []),
    ...waits.map((wait) => element("p", { class: "alert" }, `${wait.tensor} has waited ${duration(wait.seconds)} for ${wait.waiting_for}`)),
  );
}

function showHealth(text, good) {
  Object.assign(document.getElementById("health"), { textContent: text, className: `badge ${good ? "good" : "bad"}` });
}

function show() {
  const jobs = shares(picker.value);
  const serving = cluster.shards.filter((shard) => shard.status.state === "SERVING").length;
  showHealth(`${serving} of ${cluster.shards.length} shards serving`, serving > 0 && serving === cluster.shards.length);
  document.getElementById("version").textContent = cluster.shards.find((shard) => shard.status.version)?.status.version ?? "";
  const points = histories.get(picker.value)?.points ?? [];
  chart("pushes", points, ["pushes"], rate);
  chart("bytes", points, ["in", "out"], bytes);
  chart("latency", points, ["median", "p99"], duration);
  showAlerts(jobs);
  showShards(picker.value);
  showTrainers(jobs[0]?.status.trainers ?? []);
  showTensors(jobs);
  showSnapshots(jobs[0]?.snapshots ?? []);
}

async function refresh() {
  // Without any user name and password that the page's own address has.
  const response = await fetch(new URL("status.json", location.origin + location.pathname)).catch(() => null);
  const answer = response?.ok ? await response.json().catch(() => null) : null;
  setTimeout(refresh, 1000);
  if (!answer) return showHealth(response ? `refused: HTTP ${response.status}` : "this shard does not answer", false);
  cluster = answer;
  const names = [...new Set(cluster.shards.flatMap((shard) => shard.jobs.map((job) => job.name)))].sort();
  if (names.join() !== [...picker.options].map((option) => option.value).join()) {
    const chosen = picker.value || location.hash.slice(1);
    picker.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
  names.forEach(record);
  show();
}

picker.addEventListener("change", () => {
  location.hash = picker.value;
  show();
});
refresh();

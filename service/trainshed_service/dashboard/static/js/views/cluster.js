// The cluster's nodes and devices.

import { revalidating, url } from "../core/api.js";
import { h, render } from "../core/dom.js";
import * as format from "../core/format.js";
import { sum } from "../core/numbers.js";
import { poll } from "../core/poll.js";
import { jobAddress, setTitle } from "../core/router.js";
import { badge, meter, stat } from "../ui/job-parts.js";
import { empty, showError } from "../ui/notices.js";

const PACE_MS = 2000;

const total = (nodes, key) => sum(nodes.map((node) => node[key]));
const freeOf = (free, all) => `${format.count(free)} of ${format.count(all)} free`;

const usage = (label, free, all) =>
  all > 0 &&
  h(
    "div.progress",
    h("div.row.apart", h("span", label), h("span.muted", freeOf(free, all))),
    meter(1 - free / all, `${label} in use`, "running"),
  );

function deviceTile(device, names) {
  return h(
    "li.device",
    { key: device.id, "data-state": device.state },
    h("div.row.apart", h("b", device.kind === "cuda" ? "GPU" : "CPU"), badge(device.state)),
    device.job
      ? h("a.name", { href: jobAddress(device.job) }, names.get(device.job) || device.job)
      : h("span.muted", "no job"),
    h(
      "span.sub",
      [
        device.rank !== null && `rank ${device.rank}`,
        format.plural(device.cpus, "core"),
        device.pid && `pid ${device.pid}`,
      ]
        .filter(Boolean)
        .join(" · "),
    ),
  );
}

function nodeCard(node, devices, names) {
  return h(
    "section.card.node.stack",
    { key: node.id },
    h("div.row.apart", h("h2", node.hostname), h("span.muted.mono", node.address)),
    node.problem && h("p.problem", `No job runs here: ${node.problem}`),
    node.gpu_problem && h("p.problem", node.gpu_problem),
    usage("Cores", node.free_cpus, node.cpus),
    usage("GPUs", node.free_gpus, node.gpus),
    devices.length
      ? h(
          "ul.devices",
          devices.map((device) => deviceTile(device, names)),
        )
      : h("p.muted", "No device is leased on this node."),
  );
}

function overview({ ready, reason, may_grow: mayGrow, nodes, devices }, names) {
  const byNode = Map.groupBy(devices, (device) => device.node);
  const busy = devices.filter((device) => device.state === "busy");
  const join = mayGrow && [
    "Join a machine with ",
    h("code", "trainshed node --ray-address ADDRESS"),
    ".",
  ];
  return [
    h(
      "div.row",
      h("h1", "Cluster"),
      badge(ready ? "ready" : "not ready"),
      h("span.muted", reason && format.sentence(reason)),
    ),
    h(
      "dl.card.stats",
      stat("nodes", format.count(nodes.length)),
      stat("cores", freeOf(total(nodes, "free_cpus"), total(nodes, "cpus"))),
      stat(
        "GPUs",
        total(nodes, "gpus") ? freeOf(total(nodes, "free_gpus"), total(nodes, "gpus")) : "none",
      ),
      stat("devices", `${format.count(busy.length)} of ${format.count(devices.length)} busy`),
    ),
    nodes.length
      ? h(
          "div.nodes",
          nodes.map((node) => nodeCard(node, byNode.get(node.id) ?? [], names)),
        )
      : empty("No nodes", h("p", "Jobs wait in the queue until there is one. ", join)),
  ];
}

export function clusterView(root, signal) {
  const [getCluster, getJobs] = [revalidating(signal), revalidating(signal)];
  const names = new Map();

  async function load() {
    const cluster = await getCluster("/v1/cluster");
    if (cluster.devices.some(({ job }) => job && !names.has(job))) {
      const { jobs } = await getJobs(
        url("/v1/jobs", { state: ["starting", "running"], limit: 1000 }),
      );
      for (const job of jobs) names.set(job.id, job.name);
    }
    render(root, overview(cluster, names));
  }

  poll(
    signal,
    load,
    () => PACE_MS,
    (error) => showError(root, error),
  );
  setTitle("Cluster");
}

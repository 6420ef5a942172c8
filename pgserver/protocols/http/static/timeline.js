// A group's recent operations, in a row for each of some ranks, beside the share of its time that each waits.

import { isHeldUp } from "./attention.js";
import { ask } from "./daemon.js";
import { byPosition, fill, mirror, write } from "./dom.js";
import { count, eachRank, fineSpan, percent } from "./words.js";

const ROWS = 16;
const PIXELS_EACH = 24; // room for an operation and the work before it

/** It is hidden without a `job`. Each call asks the ranks anew, unless it is paused or still waits for them. */
export function drawTimeline(element, job, group, choose) {
  element.hidden = !job;
  if (!job) return;
  const view = (element.view ??= { page: 0, paused: false, asking: false });
  const pages = Math.ceil(group.size / ROWS);
  const [previous, next, pause] = [".previous", ".next", ".pause"].map((name) => element.querySelector(name));

  async function refresh() {
    const page = (view.page = Math.min(view.page, pages - 1));
    const ranks = inOrder(group).slice(page * ROWS, (page + 1) * ROWS).sort((one, other) => one - other);
    previous.hidden = next.hidden = pages === 1;
    view.asking = true;
    try {
      const answer = await ask("timeline", { job: job.name, group: group.name, ranks: ranks.join(",") });
      if (page === view.page && !(view.paused && view.drawn === page)) drawRows(element, group, ranks, answer, choose);
      view.drawn = page;
    } catch (error) {
      write(element.querySelector(".scale"), error.message);
    }
    view.asking = false;
  }

  const turn = (step) => () => {
    view.page = (view.page + step + pages) % pages;
    refresh();
  };
  [previous.onclick, next.onclick] = [turn(-1), turn(1)];
  pause.onclick = () => (pause.ariaPressed = view.paused = !view.paused);
  if (!view.paused && !view.asking) refresh();
}

/** Those that hold the group up are on the first page. */
function inOrder(group) {
  const late = isHeldUp(group) ? group.cohorts.filter((cohort) => cohort.state === "late") : [];
  const first = [...group.stragglers.map((each) => each.rank), ...late.flatMap((each) => [...eachRank(each.ranks)])];
  return [...new Set([...first.slice(0, ROWS / 2), ...Array(group.size).keys()])];
}

function drawRows(element, group, ranks, answer, choose) {
  const most = Math.max(8, Math.floor((0.75 * element.clientWidth) / PIXELS_EACH));
  const all = answer.ranks.flatMap((each) => each.operations);
  // From where every busy rank has something to show.
  const starts = answer.ranks.filter((each) => each.operations.length > most).map((each) => each.operations.at(-most).start);
  const start = starts.length ? Math.max(...starts) : Math.min(...all.map((each) => each.start));
  const length = Math.max(1e-6, Math.max(...all.map((each) => each.end)) - start);
  const onGpu = all.some((each) => each.on_gpu) ? " Times on GPUs are the host's, not the device's." : "";
  const violet = all.some((each) => each.subgroup) ? " Violet ones are on subgroups or channels." : "";
  const scale = all.length ? `Time in operations, over ${fineSpan(length)}.${violet}${onGpu}` : "No operations to show.";
  write(element.querySelector(".scale"), scale);

  mirror(element.querySelector(".rows"), "timeline-row", ranks, (rank) => rank, (row, rank) => {
    const timeline = answer.ranks.find((each) => each.rank === rank);
    const share = timeline?.waiting_share ?? null;
    row.classList.toggle("straggler", group.stragglers.some((each) => each.rank === rank));
    fill(row, { who: `rank ${rank}`, share: !timeline ? "silent" : share === null ? "" : percent(share) });
    row.querySelector(".who").onclick = () => choose(rank);
    row.querySelector(".share").style.setProperty("--share", percent(share ?? 0));
    const operations = (timeline?.operations ?? []).filter((each) => each.end >= start);
    mirror(row.querySelector(".track"), "bar", operations, byPosition, (bar, operation) => {
      const from = Math.max(start, operation.start);
      bar.style.left = `${(100 * (from - start)) / length}%`;
      bar.style.width = `${(100 * (operation.end - from)) / length}%`;
      bar.dataset.outcome = operation.outcome;
      bar.classList.toggle("subgroup", operation.subgroup);
      const size = operation.bytes ? `, ${count(operation.bytes, "byte")}` : "";
      bar.title = `${operation.title}: ${fineSpan(operation.end - operation.start)}${size}\n${operation.site}`;
    });
  });
}

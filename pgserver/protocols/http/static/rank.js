// One rank up close, in a dialog that is open whenever the address names a rank.

import { fatesOf } from "./attention.js";
import { ask } from "./daemon.js";
import { byId, byPosition, fill, mirror, write } from "./dom.js";
import { closeRank, place } from "./place.js";
import { eachRank, percent, span } from "./words.js";

const IN_TITLE = ["operation", "label", "tag"];

let shown = null; // the rank in the dialog

/** Opens, closes or refreshes it. */
export async function drawRank(stacks = false) {
  const { job, group, rank } = place();
  if (job === undefined || group === undefined || !/^\d{1,9}$/.test(rank)) return byId("rank").close();
  const name = `Rank ${rank} of ${job} / ${group}`;
  if (shown?.name !== name || !byId("rank").open) {
    shown = { name, asking: false };
    write(byId("rank-name"), name);
    byId("stacks").hidden = true;
    drawMember("asking…");
    if (!byId("rank").open) byId("rank").showModal();
  }
  const mine = shown;
  if (mine.asking && !stacks) return;
  mine.asking = true;
  try {
    const status = await ask("status", { job, ranks: rank, stacks: Number(stacks) });
    if (mine === shown) drawAnswer(status.jobs[0], group, Number(rank), stacks);
  } catch (error) {
    if (mine === shown) drawMember(error.message);
  }
  mine.asking = false;
}

function drawAnswer(job, name, rank, stacks) {
  const group = job?.groups.find((each) => each.name === name);
  const member = group?.ranks[0];
  byId("show-stacks").disabled = !member || Boolean(member.fate);
  if (stacks) {
    byId("stacks").hidden = false;
    write(byId("stacks"), member?.stacks ?? "This rank sent no stacks.");
  }
  if (!member) {
    const ending = job?.endings.findLast((each) => each.group === name);
    const cohorts = group?.cohorts ?? (ending ? fatesOf(ending) : []);
    const cohort = cohorts.find((each) => [...eachRank(each.ranks)].includes(rank));
    return drawMember(cohort ? stateOf(cohort) : "There is no such rank now.");
  }
  const facts = [
    stateOf(member),
    member.host,
    `pid ${member.pid}`,
    member.waiting_share !== null && !member.fate && `waits ${percent(member.waiting_share)} of the time`,
    group.stragglers.some((each) => each.rank === rank) && "a straggler",
  ];
  drawMember(facts.filter(Boolean).join(" · "), member);
}

function stateOf({ state, fate }) {
  return fate ? `${state}: ${fate}` : state;
}

function drawMember(facts, member = { history: [], waiting: [] }) {
  const steps = [
    ...member.history.map((step) => [step, `finished ${step.title}`, `called ${span(step.age)} ago`]),
    ...member.waiting.map((step) => [step, `waiting in ${step.title}`, `for ${span(step.age)}`]),
  ];
  write(byId("rank-facts"), facts);
  mirror(byId("steps"), "step", steps, byPosition, (row, [step, operation, age]) => {
    const given = Object.entries(step.arguments).filter(([name]) => !IN_TITLE.includes(name));
    fill(row, { operation, age, arguments: given.map((pair) => pair.join("=")).join(" "), site: step.site });
  });
}

// The address changes first. The dialog's own `close` event comes later, when a poll may have opened it again.
function close() {
  closeRank();
  byId("rank").close();
}

byId("close").onclick = close;
byId("rank").oncancel = close;
byId("show-stacks").onclick = () => drawRank(true);

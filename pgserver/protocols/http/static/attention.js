// What deserves a look, and in which order the jobs come.

const LONG_WAIT_SECONDS = 5;
const LONG_IDLE_SECONDS = 5;
const RECENT_SECONDS = 3600; // for how long a failure stays on top
const STEADY_SECONDS = 300; // and a job that was in trouble keeps its place
const FAILED_STATES = ["dead", "blamed", "silent", "disconnected"];
const FAILURES = ["peer", "mismatch", "timeout", "transport"];
const [FAILING, HELD_UP, SLOW, WELL, OVER] = [0, 1, 2, 3, 4];
const LEVELS = { failing: FAILING, "held-up": HELD_UP, slow: SLOW, idle: WELL, well: WELL, over: OVER };

export function isHeldUp(group) {
  return group.cohorts.some(
    ({ state, operation }) => state === "waiting" && !operation?.patient && operation?.age >= LONG_WAIT_SECONDS,
  );
}

export function mood(group) {
  if (group.ending) return isFailure(group.ending) && group.ago < RECENT_SECONDS ? "failing" : "over";
  if (group.cohorts.some((cohort) => FAILED_STATES.includes(cohort.state))) return "failing";
  if (group.state !== "live" || isHeldUp(group)) return "held-up";
  if (group.idle >= LONG_IDLE_SECONDS) return "idle";
  return group.stragglers.length ? "slow" : "well";
}

function isFailure(ending) {
  return FAILURES.includes(ending.cause);
}

/** Its groups, with the last ending of each one that is gone drawn like a group that is still there. */
export function groupsOf(job, now) {
  const last = new Map(job.endings.map((ending) => [ending.group, ending]));
  for (const group of job.groups) last.delete(group.name);
  const remains = [...last.values()].filter((ending) => ending.cause !== "finished").map((ending) => ({
    name: ending.group,
    state: ending.cause === "stopped" ? "stopped" : "ended",
    generation: ending.generation,
    size: ending.size,
    verdict: messageOf(ending),
    stragglers: ending.stragglers,
    cohorts: fatesOf(ending),
    ending,
    ago: now - ending.at,
  }));
  return [...job.groups, ...remains];
}

export function messageOf(ending) {
  return [ending.message, ...ending.stragglers.map((each) => each.message)].join("\n");
}

/** An ending that an earlier release has stored knows only who was at fault. */
export function fatesOf(ending) {
  if (!ending.fates.length) return ending.ranks ? [{ state: "blamed", ranks: ending.ranks }] : [];
  return ending.fates.map(({ state, ranks, text }) => ({ state, ranks, fate: text }));
}

let troubled = new Map(); // job name -> when each level of trouble was last seen

/** The jobs in order, and how many are in trouble. A wait that is long in every step does not move its job. */
export function prioritise(jobs, now) {
  troubled = new Map(jobs.map((job) => [job.name, troubled.get(job.name) ?? []]));
  const ranked = jobs.map((job) => {
    const seen = troubled.get(job.name);
    const failed = job.endings.findLast(isFailure)?.at ?? -Infinity;
    const level = Math.min(OVER, ...groupsOf(job, now).map((group) => LEVELS[mood(group)]));
    const settled = job.groups.length > 0 && job.groups.every((group) => group.state === "live");
    if (settled) seen[level] = now;
    else seen.length = 0;
    const lately = seen.findIndex((time) => now - time < STEADY_SECONDS);
    const steady = lately < 0 ? level : lately;
    const recent = now - failed < RECENT_SECONDS;
    return { job, inTrouble: steady < WELL, level: recent ? Math.min(steady, HELD_UP) : steady, failed: recent ? failed : 0 };
  });
  ranked.sort((one, other) => one.level - other.level || other.failed - one.failed);
  return { jobs: ranked.map((each) => each.job), inTrouble: ranked.filter((each) => each.inTrouble).length };
}

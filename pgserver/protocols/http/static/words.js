// Numbers, times and sets of ranks, for people.

const LONGEST_RANKS = 28;

export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

export function span(seconds) {
  for (const [unit, length] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= 2 * length) return `${Math.round(seconds / length)} ${unit}`;
  }
  return `${Math.max(0, seconds).toFixed(seconds < 10 ? 1 : 0)} s`;
}

export function fineSpan(seconds) {
  if (seconds >= 1) return span(seconds);
  return seconds >= 1e-3 ? `${Number((seconds * 1e3).toPrecision(3))} ms` : `${Math.round(seconds * 1e6)} µs`;
}

export function percent(share) {
  return `${Math.round(100 * share)}%`;
}

export function* eachRank(ranges) {
  for (const run of ranges.split(",").filter(Boolean)) {
    const [first, last = first] = run.split("-").map(Number);
    for (let rank = first; rank <= last; rank++) yield rank;
  }
}

/** A long list is cut between two numbers, never inside one. */
export function nameRanks(ranges) {
  if (ranges.length <= LONGEST_RANKS) return `${/\D/.test(ranges) ? "ranks" : "rank"} ${ranges}`;
  const shown = ranges.slice(0, ranges.lastIndexOf(",", LONGEST_RANKS));
  return `ranks ${shown},… (${[...eachRank(ranges)].length.toLocaleString("en")})`;
}

/** For matching what somebody has typed: without case or accents. */
export function plain(text) {
  return text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
}

// Numbers as people write them. Sizes, counts and durations read as they do in the terminal (units.py).

const MISSING = "–";

function orMissing(format) {
  return (value) => (value == null ? MISSING : format(value));
}

export const whole = orMissing((value) => Math.round(value).toLocaleString("en-US"));

export const count = orMissing((value) => {
  if (value >= 1e9) return `${(value / 1e9).toFixed(1)}B`;
  if (value >= 1e6) return `${(value / 1e6).toFixed(1)}M`;
  return whole(value);
});

export const decimal = orMissing((value) => {
  const magnitude = Math.abs(value);
  if (magnitude !== 0 && (magnitude < 0.01 || magnitude >= 1e6)) return value.toExponential(2);
  return value.toFixed(magnitude >= 100 ? 1 : 3);
});

export const percent = orMissing((share) => `${(100 * share).toFixed(1).replace(/\.0$/, "")}%`);

export const size = orMissing((bytes) => {
  if (bytes >= 1e9) return `${(bytes / 1e9).toFixed(2)} GB`;
  return `${(bytes / 1e6).toFixed(bytes >= 1e7 ? 0 : 1)} MB`;
});

export const speed = orMissing((rate) => `${rate < 10 ? rate.toFixed(1) : count(rate)} tokens/s`);

export const duration = orMissing((exact) => {
  const seconds = Math.round(exact);
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  const sixtieths = (value) => String(value % 60).padStart(2, "0");
  if (hours >= 48) return `${(hours / 24).toFixed(1)} days`;
  if (hours) return `${hours} h ${sixtieths(minutes)} min`;
  if (minutes) return `${minutes} min ${sixtieths(seconds)} s`;
  return `${seconds} s`;
});

export const moment = orMissing((unixSeconds) =>
  new Date(1000 * unixSeconds).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" }),
);

/** As in "1 row" or "1,200 rows". */
export function counted(number, noun) {
  return `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
}

export function capitalized(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/** A name as one word of a POSIX shell's command. */
export function shellWord(text) {
  return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

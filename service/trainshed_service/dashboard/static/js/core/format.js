// Numbers, times and names as people read them.

export const NONE = "–";
export const OPERATIONS = {
  training: "training",
  training_validation: "validation",
  evaluation: "evaluation",
  inference: "inference",
};

export const count = (number) => number.toLocaleString("en-US");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.floor(share * 100)}%`;
export const jobName = (job) => job.name || job.id;
export const cut = (text, length) =>
  text.length > length ? `${text.slice(0, length - 1)}…` : text;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** Four significant digits. Values that are not finite arrive as text and stay so. */
export function value(number) {
  if (typeof number !== "number") return number ?? NONE;
  const size = Math.abs(number);
  if (size >= 1e9 || (size && size < 1e-3)) return number.toExponential(2).replace(/\.?0+e/, "e");
  if (size >= 1000 || Number.isInteger(number)) return count(Math.round(number));
  return number.toPrecision(4);
}

export function duration(seconds) {
  if (seconds < 1) return `${Number((seconds * 1000).toPrecision(3))} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  const [minutes, hours, days] = [60, 3600, 86_400].map((unit) => Math.floor(whole / unit));
  if (days) return `${days} d ${hours % 24} h`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  return minutes ? `${minutes} min ${whole % 60} s` : `${whole} s`;
}

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(size || 1) / 3), 4);
  return `${Number((size / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

const CLOCK = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const clockFormat = new Intl.DateTimeFormat(undefined, CLOCK);
const dateFormat = new Intl.DateTimeFormat(undefined, {
  year: "numeric",
  month: "short",
  day: "numeric",
  ...CLOCK,
});

export const clock = (time) => clockFormat.format(new Date(time));
export const dateTime = (time) => dateFormat.format(new Date(time));

export function ago(time) {
  const minutes = Math.floor((Date.now() - new Date(time)) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 1440
    ? `${Math.floor(minutes / 60)} h ago`
    : `${Math.floor(minutes / 1440)} d ago`;
}

/** The time that a job or trial has held devices. */
export const runTime = ({ run_seconds: seconds }) => (seconds ? duration(seconds) : NONE);

export const place = (at) => `epoch ${count(at.epoch)}, iteration ${count(at.iteration)}`;

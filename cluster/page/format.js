// Numbers, as the page writes them.

export const whole = (number) => Math.round(number).toLocaleString("en");
export const rate = (number) => (number && number < 100 ? number.toFixed(1) : whole(number));
export const percent = (share) => `${Math.round(100 * share)}%`;
export const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const dotted = (...facts) => facts.filter(Boolean).join(" · ");

/** In powers of 1000, as memory bandwidth and model files are given. */
export function size(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), units.length - 1);
  return `${power ? rate(bytes / 1000 ** power) : whole(bytes)} ${units[power]}`;
}

export function duration(seconds) {
  return seconds < 90 ? `${Math.ceil(seconds)} s` : `${whole(seconds / 60)} min`;
}

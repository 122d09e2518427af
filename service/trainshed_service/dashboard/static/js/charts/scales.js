// A scale is `{place(value), ticks}`. A place runs from 0 at the bottom to 1 at the top, and a tick
// is `{place, text}`.

const MAX_TICKS = 12;
const NUMBER_TICKS = 5;
/** A round tick keeps this share of the axis clear of its ends, which have ticks of their own. */
const CLEARANCE = 0.07;

/** Multiples of 1, 2 or 5 times a power of ten between two numbers, at least `least` apart. */
function roundNumbers(a, b, least = 0) {
  const rough = Math.max(Math.abs(b - a) / NUMBER_TICKS, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((digit) => digit * power >= rough) * power;
  const first = Math.ceil(Math.min(a, b) / step);
  return Array.from({ length: NUMBER_TICKS + 1 }, (_, index) =>
    Number(((first + index) * step).toPrecision(12)),
  );
}

export function numberScale(bottom, top, isLog, toText) {
  const warp = isLog ? Math.log10 : Number;
  const span = warp(top) - warp(bottom);
  const place = (value) => (span ? (warp(value) - warp(bottom)) / span : 0.5);
  const rounds =
    isLog && Math.abs(span) > 1
      ? roundNumbers(warp(bottom), warp(top), 1).map((power) => Number(`1e${power}`))
      : roundNumbers(bottom, top);
  const inner = span
    ? rounds.filter((value) => Math.abs(place(value) - 0.5) < 0.5 - CLEARANCE)
    : [];
  const ticks = [...new Set([bottom, ...inner, top])];
  return { place, ticks: ticks.map((value) => ({ place: place(value), text: toText(value) })) };
}

/** `values` may be anything that JSON holds. They stand evenly apart, in their order. */
export function categoryScale(values, toText) {
  const placeOf = (index) => (values.length > 1 ? index / (values.length - 1) : 0.5);
  const places = new Map(values.map((value, index) => [JSON.stringify(value), placeOf(index)]));
  const every = Math.ceil(values.length / MAX_TICKS);
  return {
    place: (value) => places.get(JSON.stringify(value)) ?? 0,
    ticks: values
      .map((value, index) => ({ place: placeOf(index), text: toText(value) }))
      .filter((_, index) => index % every === 0),
  };
}

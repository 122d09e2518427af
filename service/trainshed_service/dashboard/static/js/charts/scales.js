// A scale is `{place(value), ticks}`. A place runs from 0 at the bottom to 1 at the top, and a tick
// is `{place, text}`.

const MAX_TICKS = 12;
const NUMBER_TICKS = 5;

export function numberScale(bottom, top, isLog, toText) {
  const [warp, unwarp] = isLog ? [Math.log, Math.exp] : [Number, Number];
  const span = warp(top) - warp(bottom);
  const place = (value) => (span ? (warp(value) - warp(bottom)) / span : 0.5);
  // Between the ends, ticks stand at round numbers near the quarters.
  const round = (value) => {
    const size = isLog ? value : Math.abs(span) / NUMBER_TICKS;
    const digit = 10 ** Math.floor(Math.log10(size));
    return Number((Math.round(value / digit) * digit).toPrecision(12));
  };
  const inner = Array.from({ length: span ? NUMBER_TICKS - 2 : 0 }, (_, index) =>
    round(unwarp(warp(bottom) + (span * (index + 1)) / (NUMBER_TICKS - 1))),
  );
  const clear = inner.filter((value) => place(value) > 0.08 && place(value) < 0.92);
  const ticks = [...new Set([bottom, ...clear, top])];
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

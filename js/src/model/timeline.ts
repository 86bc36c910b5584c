/** Live memory through a pass, as nbsize/widget/wire.py sends it. */
import { type Cells, textAt } from "./data";
import { decodeTable, type WireTable } from "./decode";

export interface Category {
  /** The column of `steps`, such as `grad_bytes`. */
  name: string;
  label: string;
  colour: string;
}

export interface Timeline {
  /** From the bottom of the stack up. */
  categories: Category[];
  /** What a budget must hold beyond the tensors. */
  overhead: number;
  stepCount: number;
  steps: Record<string, Cells>;
  peakStep: number;
  /** A row per allocation. A report that was given only a timeline frame has none. */
  lifetimes: WireTable<unknown> | null;
}

/** Allocations that differ in nothing but the index of their block. */
export interface Alive {
  bytes: number;
  count: number;
  category: string;
  pattern: string;
  layers: string[];
  op: string;
  shape: string;
  dtype: string;
  source: string;
}

export async function decodeTimeline([steps, lifetimes]: ArrayBufferView[]): Promise<Timeline> {
  const { rowCount, meta, cells } =
    await decodeTable<Pick<Timeline, "categories" | "overhead">>(steps);
  return {
    ...meta,
    stepCount: rowCount,
    steps: cells,
    peakStep: highest(cells.live_bytes.values, 0, rowCount),
    lifetimes: lifetimes ? await decodeTable(lifetimes) : null,
  };
}

function highest(live: Float64Array, start: number, end: number): number {
  let best = start;
  for (let step = start; step < end; step++) if (live[step] > live[best]) best = step;
  return best;
}

/** The highest step of each of up to `most` equal stretches, so that no peak is drawn too low. */
export function stretches({ steps, stepCount }: Timeline, most: number): number[] {
  const count = Math.max(1, Math.min(most, stepCount));
  const edge = (index: number) => Math.floor((index * stepCount) / count);
  return Array.from({ length: count }, (_, index) =>
    highest(steps.live_bytes.values, edge(index), edge(index + 1)),
  );
}

/** Where each phase first begins. */
export function phases({ steps, stepCount }: Timeline): { name: string; step: number }[] {
  const starts = new Map<string, number>();
  for (let step = 0; step < stepCount; step++) {
    const name = textAt(steps.phase, step);
    if (!starts.has(name)) starts.set(name, step);
  }
  return [...starts].map(([name, step]) => ({ name, step }));
}

/** Largest first. They add up to the step's `live_bytes`. */
export function aliveAt(
  { rowCount, cells }: WireTable<unknown>,
  step: number,
  patternOf: (layer: string) => string,
): Alive[] {
  const groups = new Map<string, Alive>();
  for (let row = 0; row < rowCount; row++) {
    if (!(cells.first_step.values[row] <= step && step <= cells.last_step.values[row])) continue;
    const [category, layer, op, shape, dtype, source] = [
      cells.category,
      cells.layer,
      cells.op,
      cells.shape,
      cells.dtype,
      cells.source,
    ].map((column) => textAt(column, row));
    const shared = { category, pattern: patternOf(layer), op, shape, dtype, source };
    const key = Object.values(shared).join("\n");
    const group = groups.get(key) ?? { ...shared, bytes: 0, count: 0, layers: [] };
    groups.set(key, group);
    group.bytes += cells.bytes.values[row];
    group.count++;
    if (group.layers.at(-1) !== layer) group.layers.push(layer);
  }
  return [...groups.values()].sort((a, b) => b.bytes - a.bytes);
}

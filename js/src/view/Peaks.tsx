import type { Peak, Verdict } from "../model/data";
import { exact, format } from "../model/format";
import { classOf, markOf } from "./outcomes";

/** A part smaller than this share of the bar cannot be seen in it. */
const LEAST_IN_LEGEND = 0.002;
const MARGIN = "The safety margin: how much more than predicted the job could need.";

export interface Judged {
  budget: number | null;
  /** Where no control shows it. */
  namesBudget: boolean;
  /** None while the figures are stale. */
  verdicts: Verdict[];
  /** Where there is a model to try other options on, and no advice on show yet. */
  advise: ((pass: string) => void) | null;
}

export function Peaks(props: Judged & { peaks: Peak[] }) {
  const { peaks, budget, namesBudget, verdicts, advise } = props;
  const known = peaks.filter((peak) => peak.peak !== null);
  if (peaks.length === 0 || (known.length === 0 && budget === null)) return null;
  const verdictOn = (peak: Peak) => verdicts.find(({ name }) => name === peak.name);
  const marginOf = (peak: Peak) => verdictOn(peak)?.margin ?? 0;
  const ends = known.map((peak) => (peak.required ?? 0) + marginOf(peak));
  const scale = Math.max(budget ?? 0, ...ends, 1);
  const share = (bytes: number) => `${(bytes / scale) * 100}%`;
  const legend = known[0]?.parts.filter((_, index) =>
    known.some(({ parts }) => parts[index].bytes > scale * LEAST_IN_LEGEND),
  );
  const over = verdicts.find((verdict) => verdict.has_remedy);
  return (
    <div class={budget === null ? "peaks" : "peaks judged"}>
      {peaks.map((peak) => (
        <div class="peak" key={peak.name}>
          <span class="muted">{peak.label}</span>
          <b title={exact(peak.peak ?? Number.NaN, "bytes")}>
            {format(peak.peak ?? Number.NaN, "bytes")}
          </b>
          <div
            class="stack"
            role="img"
            aria-label={
              peak.parts
                .filter((part) => part.bytes > 0)
                .map(describe)
                .join(", ") || "Unknown"
            }
          >
            {peak.parts.map((part) => (
              <i
                key={part.label}
                title={describe(part)}
                style={{ background: part.colour, width: share(part.bytes) }}
              />
            ))}
            {marginOf(peak) > 0 && (
              <i
                class="margin"
                title={`Margin: ${format(marginOf(peak), "bytes")}`}
                style={{ width: share(marginOf(peak)) }}
              />
            )}
            {budget !== null && peak.peak !== null && verdicts.length > 0 && (
              <span
                class="budget"
                style={{ left: share(budget) }}
                title={`Budget: ${format(budget, "bytes")}`}
              />
            )}
          </div>
          <Outcome peak={peak} hasBudget={budget !== null} verdict={verdictOn(peak)} />
        </div>
      ))}
      <div class="beneath">
        <ul class="legend">
          {legend?.map(({ label, meaning, colour }) => (
            <li key={label} style={{ "--hue": colour }} title={meaning}>
              {label}
            </li>
          ))}
          {known.some((peak) => marginOf(peak) > scale * LEAST_IN_LEGEND) && (
            <li class="margin" title={MARGIN}>
              Margin
            </li>
          )}
          {budget !== null && namesBudget && <li class="rule">Budget {format(budget, "bytes")}</li>}
        </ul>
        {over && advise && (
          <button type="button" class="link" onClick={() => advise(over.name)}>
            Find ways to fit
          </button>
        )}
      </div>
    </div>
  );
}

function describe(part: Peak["parts"][number]): string {
  return `${part.label}: ${format(part.bytes, "bytes")}`;
}

function Outcome(props: { peak: Peak; hasBudget: boolean; verdict?: Verdict }) {
  const { peak, hasBudget, verdict } = props;
  if (verdict) {
    return (
      <span class={`verdict ${classOf(verdict.outcome)}`} role="status" title={verdict.sentence}>
        {markOf(verdict.outcome)} {verdict.text}
      </span>
    );
  }
  const needsMore = !hasBudget && peak.required !== null && peak.required !== peak.peak;
  return (
    <span class="verdict muted" role="status">
      {needsMore && `needs ${format(peak.required as number, "bytes")}`}
    </span>
  );
}

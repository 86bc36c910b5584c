import { format } from "../model/format";
import type { Advice } from "../model/panel";
import { Notes } from "./Notes";
import { classOf } from "./outcomes";
import type { Controls } from "./useControls";

const EFFECTS: Record<string, string> = {
  none: "same result",
  numerics: "changes numerics",
  training: "changes training",
};

function cost(extraFlops: number | null): string {
  const percent = Math.round((extraFlops ?? 0) * 100);
  return percent === 0 ? "" : `${format(percent, "number", true)}% compute`;
}

function heading({ rows }: Advice): string {
  if (rows.some((row) => row.outcome === "fits")) return "Ways to fit, cheapest first";
  const someMay = rows.some((row) => row.outcome === "may fit");
  return someMay ? "No change is sure to make it fit" : "No change makes it fit";
}

interface Props {
  advice: Advice;
  controls: Controls | null;
  printing: boolean;
}

/** The advice. A report has no `controls`, so it lists each way's code in place of a button. */
export function Ways({ advice, controls, printing }: Props) {
  const applied = controls?.panel.applied;
  return (
    <section class="ways" aria-label="Ways to fit">
      <div class="caption">
        <h3>{heading(advice)}</h3>
        {controls && (
          <button type="button" class="link" onClick={() => controls.act({ action: "dismiss" })}>
            Close
          </button>
        )}
      </div>
      <ol>
        {advice.rows.map((row, index) => (
          <li key={index} class={index === applied ? "applied" : undefined}>
            <span class="change">{row.change}</span>
            <span class="muted">{cost(row.extra_flops)}</span>
            <span class="muted">{EFFECTS[row.effect] ?? row.effect}</span>
            <span class={`number ${classOf(row.outcome)}`} title={row.reason}>
              {row.text}
            </span>
            {controls && (
              <button
                type="button"
                aria-label={`${index === applied ? "Undo" : "Apply"}: ${row.change}`}
                onClick={() =>
                  controls.act({ action: "apply", subject: index === applied ? null : index })
                }
              >
                {index === applied ? "Undo" : "Apply"}
              </button>
            )}
            {row.code && index === applied && <pre>{row.code}</pre>}
            {row.code && !controls && (
              <details open={printing}>
                <summary>Code</summary>
                <pre>{row.code}</pre>
              </details>
            )}
          </li>
        ))}
      </ol>
      <Notes notes={advice.notes.map((text) => ({ label: "", text }))} showsAll={printing} />
    </section>
  );
}

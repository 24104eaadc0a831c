// The thresholds that a person has chosen, and the flags that give the same objects.
// Scores come in thousandths, rounded up, so comparing them here agrees with the detector.

const CORRECTED_SCORE = 1001; // A person's labels exceed every threshold.
const MAX_WEAK_SCORE = 100;

class Thresholds {
  #runConf;
  #runOwn;
  #conf = null;
  #own = new Map(); // Null for a class that was handed back to the default.

  constructor({ conf, classes }) {
    this.#runConf = conf;
    this.#runOwn = new Map(classes.filter(label => label.conf !== null).map(label => [label.name, label.conf]));
  }

  reset() {
    this.#conf = null;
    this.#own.clear();
  }

  // The run kept nothing weaker than its own thresholds, so none goes below them.
  get conf() {
    return Math.max(this.#conf ?? 0, this.#runConf);
  }

  of(name) {
    const chosen = this.hasOwn(name) ? this.#own.get(name) ?? 0 : this.conf;
    return Math.max(chosen, this.#runOwn.get(name) ?? this.#runConf);
  }

  hasOwn(name) {
    return this.#own.has(name) ? this.#own.get(name) !== null : this.#runOwn.has(name);
  }

  setConf(value) {
    this.#conf = value;
  }

  setOwn(name, value) {
    this.#own.set(name, value);
  }

  // Those of the run are always spelled out: they may be in a class file, which --conf doesn't override.
  get flags() {
    const chosen = [...this.#own.keys()].filter(name => this.hasOwn(name));
    const names = [...new Set([...this.#runOwn.keys(), ...chosen])];
    const own = names.map(name => `--class-conf ${shellQuoted(`${name}=${this.of(name)}`)}`);
    return [`--conf ${this.conf}`, ...own].join(" ");
  }
}

// A slider has 100 steps. Where all scores are weak, it ends at 0.1.
function scaleFor(classes) {
  const scores = classes.flatMap(({ tally }) => tally.map(([score]) => score)).filter(score => score < CORRECTED_SCORE);
  const steps = scores.length && scores.every(score => score <= MAX_WEAK_SCORE) ? 1000 : 100;
  // Rounded down, so that from the run's 0.125 the next step is 0.13. The margin is for 0.29 * 100 < 29.
  return { last: 100, valueAt: position => position / steps, positionOf: value => Math.floor(value * steps + 1e-9) };
}

function countAbove({ tally }, threshold) {
  return tally.reduce((sum, [score, times]) => sum + (score / 1000 > threshold ? times : 0), 0);
}

function shellQuoted(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

// The thresholds that a person has chosen, and the flags that give the same objects.
// Scores come in thousandths, rounded up, so comparing them here agrees with the detector.

const CORRECTED_SCORE = 1001; // A person's labels exceed every threshold.
const MAX_WEAK_SCORE = 100;

class Thresholds {
  #runConf;
  #runOwn;
  #names;
  #conf = null;
  #own = new Map(); // Null for a class that was handed back to the default.

  constructor({ conf, classes }) {
    this.#runConf = conf;
    this.#runOwn = new Map(classes.filter(one => one.conf !== null).map(one => [one.name, one.conf]));
    this.#names = new Set(classes.map(one => one.name));
  }

  // Only what the person chose, so that it also suits the page of a later run.
  get choices() {
    return { conf: this.#conf, own: [...this.#own] };
  }

  set choices({ conf, own }) {
    this.#conf = conf;
    this.#own = new Map(own);
  }

  reset() {
    this.choices = { conf: null, own: [] };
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
    const chosen = [...this.#own.keys()].filter(name => this.#names.has(name) && this.hasOwn(name));
    const names = [...new Set([...this.#runOwn.keys(), ...chosen])];
    const own = names.map(name => `--class-conf ${shellQuoted(`${name}=${this.of(name)}`)}`);
    return [`--conf ${this.conf}`, ...own].join(" ");
  }
}

// The steps of a slider from 0 to 1. It has 100, so where all scores are weak it ends at 0.1.
function stepsFor(classes) {
  const scores = classes.flatMap(({ tally }) => tally.map(([score]) => score)).filter(score => score < CORRECTED_SCORE);
  return scores.length && scores.every(score => score <= MAX_WEAK_SCORE) ? 1000 : 100;
}

function exceeds(score, threshold) {
  return score / 1000 > threshold;
}

function shellQuoted(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

// The thresholds that a person has chosen, and the flags that give the same objects.
// Scores come in thousandths, rounded up, so comparing them here agrees with the detector.

const CORRECTED_SCORE = 1001; // A person's labels exceed every threshold.

class Thresholds {
  #runConf;
  #runOwn;

  constructor({ conf, classes }) {
    this.#runConf = conf;
    this.#runOwn = new Map(classes.filter(one => one.conf !== null).map(one => [one.name, one.conf]));
    this.reset();
  }

  reset() {
    this.conf = this.#runConf;
    // Those of the run are always spelled out: they may be in a class file, which --conf doesn't override.
    this.own = new Map(this.#runOwn);
  }

  // The run kept nothing weaker than its own thresholds, so neither setter goes below them.
  setConf(value) {
    this.conf = Math.max(value, this.#runConf);
  }

  setOwn(name, value) {
    this.own.set(name, Math.max(value, this.#runOwn.get(name) ?? this.#runConf));
  }

  of(name) {
    return this.own.get(name) ?? this.conf;
  }

  get flags() {
    const own = [...this.own].map(([name, value]) => `--class-conf ${shellQuoted(`${name}=${value}`)}`);
    return [`--conf ${this.conf}`, ...own].join(" ");
  }
}

function exceeds(score, threshold) {
  return score / 1000 > threshold;
}

function scoreText(score) {
  return score === CORRECTED_SCORE ? "corrected" : (score / 1000).toFixed(3);
}

function shellQuoted(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

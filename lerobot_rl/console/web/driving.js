"use strict";

// Moves go by a key's place, so that they lie together on any layout. Each is an axis and a direction.
const MOVES = {
  KeyW: [0, 1], KeyS: [0, -1], KeyA: [1, 1], KeyD: [1, -1], KeyE: [2, 1], KeyC: [2, -1],
  ArrowUp: [0, 1], ArrowDown: [0, -1], ArrowLeft: [1, 1], ArrowRight: [1, -1],
};
const GRIPS = { g: "grip", o: "open" };
// By their numbers in the browsers' standard layout: A, B, X, Y, Back and Start.
const PAD_BUTTONS = { 0: "failure", 1: "start", 2: "rerecord", 3: "success", 8: "pause", 9: "stop" };
const PAD_GRIPS = { 6: "open", 7: "grip" };
const PAD_TAKEOVER = 5;
const PAD_STICKS = [1, 0, 3]; // for x, y and z; each reads negative toward ahead, left and up
const DEAD_ZONE = 0.15;
const BEAT = 25; // milliseconds; the server stops the arm if a few in a row are missing

// The keyboard, the touch buttons and the gamepad as a teleoperator. `send` goes to the server, and `press` clicks one of the page's buttons.
class Driving {
  isOn = false;
  #held = new Set();
  #isAway = false;
  #pad = { pressed: new Set(), wasAtRest: false };

  constructor(send, press) {
    Object.assign(this, { send, press });
    addEventListener("keyup", (event) => {
      if (event.key === "Meta") this.#held.clear(); // macOS reports no release of a key that was let go under it
      this.#held.delete(event.code);
      this.#beat();
    });
    addEventListener("focus", () => (this.#isAway = false));
    addEventListener("blur", () => this.#leave(true));
    addEventListener("pagehide", () => this.#leave(true));
    addEventListener("contextmenu", () => this.#held.size && this.#leave(false)); // a menu swallows releases
    addEventListener("gamepaddisconnected", () => this.#leave(false));
    for (const button of document.querySelectorAll("#touch button")) this.#listenTo(button);
    setInterval(() => this.#beat(), BEAT);
  }

  // A touch button is its key, for as long as that finger is down. Several can be held at once.
  #listenTo(button) {
    const { code, grip } = button.dataset;
    button.onpointerdown = (event) => {
      button.setPointerCapture(event.pointerId);
      button.classList.add("held");
      if (this.isOn) this.#engage(code, grip);
    };
    button.onlostpointercapture = () => {
      button.classList.remove("held");
      this.#held.delete(code);
      this.#beat();
    };
    button.oncontextmenu = (event) => {
      event.preventDefault(); // which a long press would open
      event.stopPropagation();
    };
  }

  // Returns whether the key is one of its own.
  keyDown(event) {
    const grip = GRIPS[event.key.toLowerCase()];
    if (!this.isOn || !(grip || MOVES[event.code])) return false;
    if (!event.repeat) this.#engage(event.code, grip);
    return true;
  }

  #engage(code, grip) {
    this.#isAway = false;
    this.send({ press: "take" });
    if (grip) this.send({ press: grip });
    else this.#held.add(code);
    this.#beat();
  }

  #leave(staysAway) {
    this.#held.clear();
    this.#isAway = staysAway;
    this.#pad.wasAtRest = false;
    this.send({ away: true });
  }

  #beat() {
    if (!this.isOn || this.#isAway || document.hidden || !document.hasFocus()) return;
    const move = this.#readPad();
    for (const [axis, direction] of [...this.#held].map((code) => MOVES[code])) move[axis] += direction;
    const engaged = this.#held.size > 0 || (this.#pad.wasAtRest && this.#pad.pressed.has(PAD_TAKEOVER));
    this.send({ move: move.map((part) => Math.max(-1, Math.min(part, 1))), engaged }, { droppable: true });
  }

  // A pad counts only once it has been seen at rest, so one that drifts or lies on its sticks moves nothing.
  #readPad() {
    const pad = [...(navigator.getGamepads?.() ?? [])].find((each) => each?.mapping === "standard");
    const state = this.#pad;
    setText("pad", !pad ? "" : state.wasAtRest ? "· gamepad ready" : "· let go of the gamepad");
    if (!pad) return [0, 0, 0];
    const beyond = (value) => (Math.sign(value) * Math.max(Math.abs(value) - DEAD_ZONE, 0)) / (1 - DEAD_ZONE);
    const move = PAD_STICKS.map((axis) => beyond(-pad.axes[axis]));
    const pressed = new Set(pad.buttons.flatMap((button, number) => (button.value > 0.6 ? [number] : [])));
    state.wasAtRest ||= !pressed.size && move.every((part) => part === 0);
    if (!state.wasAtRest) return [0, 0, 0];
    for (const number of [...pressed].filter((each) => !state.pressed.has(each))) {
      if (number === PAD_TAKEOVER) this.send({ press: "take" });
      else if (PAD_GRIPS[number]) this.send({ press: PAD_GRIPS[number] });
      else if (PAD_BUTTONS[number]) this.press(PAD_BUTTONS[number]);
    }
    if (state.pressed.has(PAD_TAKEOVER) && !pressed.has(PAD_TAKEOVER)) this.send({ press: "give" });
    state.pressed = pressed;
    return move;
  }
}

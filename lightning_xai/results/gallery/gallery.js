"use strict";
// The filters, the switch and the larger view of each gallery on the page.
// Names come from users. They are only ever set as text, and are never the keys of an object.

const CARDS_PER_PAGE = 48;
const SETS = ["tag", "label", "predicted"];
const FILTERS = ["name", ...SETS, "concept", "least", "most"];
const METHOD = "method:";

const count = (number) => number.toLocaleString("en");
const folded = (text) => text.normalize("NFKC").toLowerCase();
// A select's empty value means "any", so that of a name has a mark in front.
const option = (name, mark = "=") => new Option(name, mark + name);

class Gallery {
  constructor(root) {
    this.root = root;
    this.window = root.querySelector(".window");
    this.dialog = root.querySelector("dialog");
    this.cards = [...root.querySelectorAll(".stored > noscript")].map((stored) => {
      const card = { name: "", tag: [], label: [], predicted: [], methods: [], regions: {} };
      Object.assign(card, JSON.parse(stored.dataset.card));
      return { ...card, stored, name: folded(card.name) };
    });
    // The page may have been cut off within its last card.
    if (!this.cards.at(-1)?.stored.textContent.endsWith("</article>")) this.cards.pop();
    this.offerFilters();
    this.listen();
    const beside = root.querySelector(".beside");
    if (beside) this.window.before(beside);
    root.querySelector(".controls").hidden = false;
    this.filter();
  }

  field(name) {
    return this.root.querySelector(`[name="${name}"]`);
  }

  // Show only the controls that tell some cards from others.
  offerFilters() {
    const offer = (name, useful) => {
      this.field(name).closest("label, fieldset").hidden = !useful;
    };
    const byName = new Intl.Collator(undefined, { numeric: true }).compare;
    for (const set of SETS) {
      const uses = new Map();
      for (const card of this.cards) {
        for (const name of new Set(card[set])) uses.set(name, (uses.get(name) ?? 0) + 1);
      }
      const names = set === "tag" ? [...uses.keys()] : [...uses.keys()].sort(byName);
      for (const name of names) this.field(set).add(option(name));
      offer(set, [...uses.values()].some((used) => used < this.cards.length));
    }
    const methods = new Set(this.cards.flatMap((card) => card.methods));
    for (const method of methods) this.field("maps").add(option(method, METHOD));
    this.switchTo(this.root.dataset.first);
    offer("maps", methods.size);
    offer("concept", this.field("concept").length > 1);
    offer("confidence", new Set(this.cards.map((card) => card.confidence)).size > 1);
    this.root.querySelector(".filters").hidden = this.cards.length < 2;
    for (const slider of this.root.querySelectorAll(".opacity")) slider.hidden = !methods.size;
  }

  listen() {
    const on = (selector, event, action) => {
      for (const one of this.root.querySelectorAll(selector)) one.addEventListener(event, action);
    };
    on(".filters", "input", () => this.filter());
    on(".filters", "submit", (event) => event.preventDefault());
    on("[name=maps]", "input", () => this.render());
    on("[name=opacity]", "input", ({ target }) => {
      this.root.style.setProperty("--opacity", target.value / 100);
      for (const slider of this.root.querySelectorAll("[name=opacity]")) slider.value = target.value;
    });
    on(".clear", "click", () => this.choose({}));
    on("[data-turn]", "click", ({ target }) => this.turn(target));
    on("[data-step]", "click", ({ target }) => this.enlarge(this.at + Number(target.dataset.step)));
    on(".close", "click", () => this.dialog.close());
    on("dialog", "close", () => this.focus(this.at));
    on("dialog", "click", ({ target, clientX: x, clientY: y }) => {
      const { left, top, right, bottom } = this.dialog.getBoundingClientRect();
      const outside = x < left || x > right || y < top || y > bottom;
      if (target === this.dialog && outside) this.dialog.close();
    });
    on(".window", "click", ({ target }) => {
      if (target.closest(".name, .stage")) this.enlarge(this.placeOf(target));
    });
    on(".window, dialog", "keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step || event.altKey || event.metaKey || event.target.matches("input")) return;
      event.preventDefault();
      if (this.dialog.open) this.enlarge(this.at + step);
      else this.focus(this.placeOf(event.target) + step);
    });
  }

  // Show a method if the gallery has it, or with null no maps.
  switchTo(method) {
    const value = method === null ? "none" : method && METHOD + method;
    const choice = [...this.field("maps").options].find((one) => one.value === value);
    if (choice) choice.selected = true;
  }

  // Set the filters that a link names, and clear the others.
  choose(wanted) {
    for (const name of FILTERS) {
      const field = this.field(name);
      let value = String(wanted[name] ?? "");
      if (SETS.includes(name) && name in wanted) {
        const choice = option(value);
        value = choice.value;
        if (![...field.options].some((one) => one.value === value)) field.add(choice);
      }
      field.value = value;
    }
    this.switchTo(wanted.maps);
    this.filter();
    this.focus(0, { preventScroll: true });
  }

  filter() {
    const value = (name) => this.field(name).value;
    const words = folded(value("name")).split(/\s+/);
    const sets = SETS.filter(value).map((set) => [set, value(set).slice(1)]);
    const [concept, least, most] = ["concept", "least", "most"].map(value);
    this.chosen = this.cards.filter(
      (card) =>
        words.every((word) => card.name.includes(word)) &&
        sets.every(([set, name]) => card[set].includes(name)) &&
        (!concept || concept in card.regions) &&
        (!least || card.confidence >= Number(least)) &&
        (!most || card.confidence <= Number(most)),
    );
    for (const name of FILTERS) this.field(name).classList.toggle("active", Boolean(value(name)));
    this.root.querySelector(".clear").hidden = !FILTERS.some(value);
    this.first = 0;
    this.render();
  }

  render() {
    const shown = this.chosen.slice(this.first, this.first + CARDS_PER_PAGE);
    this.window.replaceChildren(...shown.map((card) => this.tile(card)));
    const [all, chosen] = [this.cards.length, this.chosen.length];
    let status = `${count(all)} image${all === 1 ? "" : "s"}`;
    if (chosen < all) status = `${chosen ? count(chosen) : "None"} of ${status}`;
    const paged = chosen > CARDS_PER_PAGE;
    if (paged) status += `, showing ${count(this.first + 1)}–${count(this.first + shown.length)}`;
    this.root.querySelector("[role=status]").textContent = status;
    for (const part of this.root.querySelectorAll(".controls .pager, .last")) part.hidden = !paged;
    for (const button of this.root.querySelectorAll("[data-turn]")) {
      const next = this.first + button.dataset.turn * CARDS_PER_PAGE;
      // A button that is disabled outright would lose the keyboard's focus.
      button.setAttribute("aria-disabled", !this.chosen[next]);
    }
  }

  // Make the elements of a card, with the chosen concept outlined.
  build(card) {
    const template = document.createElement("template");
    template.innerHTML = card.stored.textContent; // The page's own HTML, with every name escaped.
    const article = template.content.firstElementChild;
    for (const map of article.querySelectorAll("img")) map.loading = "eager";
    const region = card.regions[this.field("concept").value];
    for (const frame of region ? article.querySelectorAll(".frame") : []) {
      const [left, top, right, bottom] = region;
      const outline = frame.appendChild(document.createElement("div"));
      outline.className = "region";
      outline.style.inset = [top, 1 - right, 1 - bottom, left].map((x) => `${100 * x}%`).join(" ");
    }
    return article;
  }

  tile(card) {
    const article = this.build(card);
    const maps = this.field("maps").value;
    if (maps !== "all") {
      for (const figure of article.querySelectorAll("[data-method]")) {
        if (METHOD + figure.dataset.method !== maps || figure.matches(".sheet")) figure.remove();
      }
      const left = article.querySelectorAll("[data-method]").length;
      article.classList.toggle("covered", left > 0);
      article.classList.toggle("several", left > 1);
      article.style.setProperty("--n", left || 1);
    }
    const name = article.querySelector(".name");
    const button = Object.assign(document.createElement("button"), {
      type: "button",
      className: "name",
      title: name.textContent,
    });
    button.setAttribute("aria-haspopup", "dialog");
    button.append(...name.childNodes);
    name.replaceWith(button);
    return article;
  }

  placeOf(element) {
    return this.first + [...this.window.children].indexOf(element.closest("article"));
  }

  turn(button) {
    const first = this.first + button.dataset.turn * CARDS_PER_PAGE;
    if (!this.chosen[first]) return;
    this.first = first;
    this.render();
    if (this.root.getBoundingClientRect().top < 0) this.root.scrollIntoView();
    if (button.closest(".last")) this.focus(first, { preventScroll: true });
  }

  // Give a card the keyboard, on whichever page it is.
  focus(at, options) {
    if (!this.chosen[at]) return;
    const first = at - (at % CARDS_PER_PAGE);
    if (first !== this.first) {
      this.first = first;
      this.render();
    }
    this.window.children[at - first].querySelector(".name").focus(options);
  }

  enlarge(at) {
    if (!this.chosen[at]) return;
    this.at = at;
    this.dialog.querySelector(".large").replaceChildren(this.build(this.chosen[at]));
    const place = `${count(at + 1)} of ${count(this.chosen.length)}`;
    this.dialog.querySelector(".count").textContent = place;
    for (const button of this.dialog.querySelectorAll("[data-step]")) {
      button.setAttribute("aria-disabled", !this.chosen[at + Number(button.dataset.step)]);
    }
    if (this.dialog.open) return;
    this.dialog.showModal();
    // The attribute autofocus would also ask for the focus while the page loads.
    this.dialog.querySelector(".close").focus();
  }
}

addEventListener("DOMContentLoaded", () => {
  const roots = [...document.querySelectorAll(".gallery:has(.stored)")];
  const galleries = roots.map((root) => new Gallery(root));
  // A link with data-filter leads to the page's first gallery, and sets its filters.
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#']");
    if (!link) return;
    event.preventDefault();
    // A frame may have no address of its own. Elsewhere, Back returns to the link.
    if (location.protocol !== "about:") location.hash = link.hash;
    if (link.dataset.filter) galleries[0].choose(JSON.parse(link.dataset.filter));
    (link.dataset.filter ? roots[0] : document.getElementById(link.hash.slice(1))).scrollIntoView();
  });
});

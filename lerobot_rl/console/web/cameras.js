"use strict";

// A message is the length of a JSON list of pictures, that list, and their JPEGs.
async function showPictures(message) {
  let offset = 4 + new DataView(message).getUint32(0, true);
  const pictures = JSON.parse(new TextDecoder().decode(message.slice(4, offset)));
  const files = pictures.map(({ bytes }) => new Blob([message.slice(offset, (offset += bytes))], { type: "image/jpeg" }));
  const bitmaps = await Promise.all(files.map((file) => createImageBitmap(file)));

  const layout = JSON.stringify(pictures.map(({ name, crop }, i) => [name, crop, bitmaps[i].width, bitmaps[i].height]));
  if (byId("cameras").dataset.layout !== layout) arrangeCameras(layout);
  byId("cameras").querySelectorAll("canvas").forEach((canvas, i) => {
    canvas.getContext("bitmaprenderer").transferFromImageBitmap(bitmaps[i]);
  });
}

function arrangeCameras(layout) {
  const [cameras, entries] = [byId("cameras"), JSON.parse(layout)];
  cameras.dataset.layout = layout;
  cameras.style.setProperty("--columns", entries.length <= 3 ? entries.length : Math.ceil(entries.length / 2));
  cameras.style.setProperty("--narrow-columns", Math.min(entries.length, 2));
  cameras.replaceChildren();
  for (const [name, crop, width, height] of entries) {
    const figure = add(add(cameras, "div", { class: "slot" }), "figure", { style: `--aspect: ${width / height}` });
    add(figure, "canvas", { width, height });
    if (crop) {
      const sides = ["left", "top", "width", "height"].map((side, i) => `${side}: ${100 * crop[i]}%`);
      add(figure, "div", { class: "crop", style: sides.join("; ") });
    }
    add(figure, "figcaption", {}, name);
  }
}

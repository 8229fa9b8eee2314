"use strict";

/** Decodes crops from the sprite sheets, and draws them. A crop is an array of intensities for each channel. */
class CropReader {
  static DISPLAY_QUANTILES = [0.01, 0.997];
  static MERGE_COLORS = [
    ["blue", [0, 0.35, 1]], ["green", [0, 1, 0]], ["red", [1, 0, 0]], ["gray", [0.4, 0.4, 0.4]],
  ];

  constructor(images) {
    this.images = images;
  }

  async readCrop(index) {
    const { sheets, sheet_cell_count: sheetCellCount, crop_size: size, tile_size: tileSize, low, high } = this.images;
    const sheet = new Image();
    await new Promise((resolve, reject) => {
      Object.assign(sheet, { onload: resolve, onerror: reject, src: sheets[Math.floor(index / sheetCellCount)] });
    });
    const canvas = Object.assign(document.createElement("canvas"), { width: size, height: sheet.height });
    const context = canvas.getContext("2d", { willReadFrequently: true });
    context.drawImage(sheet, -(index % sheetCellCount) * tileSize, 0);
    return low.map((minimum, channel) => {
      const { data } = context.getImageData(0, channel * tileSize, size, size);
      const range = high[channel] - minimum;
      return Float32Array.from({ length: size * size }, (_, pixel) => minimum + range * (data[4 * pixel] / 255) ** 2);
    });
  }

  /** Compute the intensities that are shown as black and as full brightness in `channel` of all `crops`. */
  computeRange(crops, channel) {
    const values = new Float32Array(crops.length * crops[0][channel].length);
    crops.forEach((crop, index) => values.set(crop[channel], index * crop[channel].length));
    values.sort();
    return CropReader.DISPLAY_QUANTILES.map((quantile) => values[Math.floor(quantile * values.length)]);
  }

  /** Draw `crop` on a new canvas, as the sum of `layers`, each {channel, range, color}. */
  drawCrop(crop, layers) {
    const size = this.images.crop_size;
    const image = new ImageData(size, size);
    for (const { channel, range: [low, high], color } of layers) {
      crop[channel].forEach((value, pixel) => {
        const level = 255 * Math.min(1, Math.max(0, (value - low) / (high - low || 1)));
        color.forEach((weight, component) => { image.data[4 * pixel + component] += weight * level; });
        image.data[4 * pixel + 3] = 255;
      });
    }
    const canvas = Object.assign(document.createElement("canvas"), { width: size, height: size });
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas;
  }
}

"use strict";

/** A scatter plot on a canvas. A point is {row, x, y, color, label}; earlier points are labeled first. */
class GeneMap {
  static MARGIN = 28;
  static MAX_ZOOM = 64;
  static PICK_RADIUS = 16;
  static MAX_LABEL_COUNT = 40;
  static MAX_LABEL_ATTEMPT_COUNT = 300;
  static MAX_OBSTACLE_COUNT = 80;
  static DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

  constructor(canvas, onSelect) {
    this.canvas = canvas;
    this.onSelect = onSelect;
    this.neighborRows = [];
    this.setPoints([]);
    new ResizeObserver(() => this.draw()).observe(canvas);
    let dragDistance = 0;
    canvas.addEventListener("pointerdown", () => { dragDistance = 0; });
    canvas.addEventListener("pointermove", (event) => {
      if (event.buttons && this.zoom > 1) {
        dragDistance += Math.hypot(event.movementX, event.movementY);
        this.center = [this.center[0] - event.movementX / this.scale[0], this.center[1] - event.movementY / this.scale[1]];
        this.draw();
      }
      canvas.title = this.findPointAt(event)?.label ?? "";
    });
    canvas.addEventListener("click", (event) => {
      const point = this.findPointAt(event);
      if (point && dragDistance < GeneMap.PICK_RADIUS) onSelect(point.row);
    });
    canvas.addEventListener("keydown", (event) => {
      if (!(event.key in GeneMap.DIRECTIONS)) return;
      event.preventDefault();
      this.moveSelection(GeneMap.DIRECTIONS[event.key]);
    });
  }

  /** Store `points` with coordinates from 0 to 1, y downward. */
  setPoints(points) {
    const [normalizeX, normalizeY] = ["x", "y"].map((axis) => {
      const low = points.reduce((value, point) => Math.min(value, point[axis]), Infinity);
      const high = points.reduce((value, point) => Math.max(value, point[axis]), -Infinity);
      return (value) => (high > low ? (value - low) / (high - low) : 0.5);
    });
    this.points = points.map((point) => ({ ...point, x: normalizeX(point.x), y: 1 - normalizeY(point.y) }));
    this.pointByRow = new Map(this.points.map((point) => [point.row, point]));
    this.selected = undefined;
    this.zoom = 1;
    this.multiplyZoom(1);
  }

  selectRow(row, neighborRows) {
    this.selected = this.pointByRow.get(row);
    this.neighborRows = neighborRows;
    if (this.selected && !this.isVisible(this.project(this.selected))) this.multiplyZoom(1);
    this.draw();
  }

  /** Zoom by `factor` about the selected point. */
  multiplyZoom(factor) {
    this.zoom = Math.min(GeneMap.MAX_ZOOM, Math.max(1, this.zoom * factor));
    if (this.zoom === 1) this.center = [0.5, 0.5];
    else if (this.selected) this.center = [this.selected.x, this.selected.y];
    this.canvas.style.touchAction = this.zoom > 1 ? "none" : "";
    this.draw();
  }

  project(point) {
    return [point.x, point.y].map((value, axis) => this.size[axis] / 2 + (value - this.center[axis]) * this.scale[axis]);
  }

  isVisible(position) {
    return position.every((value, axis) => value >= 0 && value <= this.size[axis]);
  }

  /** Return the point with the lowest `computeCost(dx, dy)` from `origin`, if any is under `maxCost`. */
  findNearestPoint(origin, maxCost, computeCost) {
    let nearest;
    for (const point of this.points) {
      const [x, y] = this.project(point);
      const cost = computeCost(x - origin[0], y - origin[1]);
      if (cost < maxCost) {
        maxCost = cost;
        nearest = point;
      }
    }
    return nearest;
  }

  findPointAt(event) {
    return this.findNearestPoint([event.offsetX, event.offsetY], GeneMap.PICK_RADIUS, Math.hypot);
  }

  moveSelection([directionX, directionY]) {
    const computeCost = (dx, dy) => {
      const forward = dx * directionX + dy * directionY;
      return forward > 0 ? forward + 2 * Math.abs(dx * directionY - dy * directionX) : Infinity;
    };
    const next = this.selected ? this.findNearestPoint(this.project(this.selected), Infinity, computeCost) : this.points[0];
    if (next) this.onSelect(next.row);
  }

  draw() {
    const { canvas, points, selected } = this;
    this.size = [canvas.clientWidth, canvas.clientHeight];
    this.scale = this.size.map((length) => (length - 2 * GeneMap.MARGIN) * this.zoom);
    canvas.width = this.size[0] * devicePixelRatio;
    canvas.height = this.size[1] * devicePixelRatio;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    const radius = Math.min(5, Math.max(1.6, (60 * this.zoom) / Math.sqrt(points.length)));
    const traceCircle = (point, circleRadius) => {
      context.beginPath();
      context.arc(...this.project(point), circleRadius, 0, 2 * Math.PI);
    };
    for (const point of [...points].reverse()) {
      context.fillStyle = point.color;
      traceCircle(point, radius);
      context.fill();
    }
    const highlighted = [selected, ...this.neighborRows.map((row) => this.pointByRow.get(row))].filter(Boolean);
    context.strokeStyle = "#1b1f24";
    for (const point of highlighted) {
      context.lineWidth = point === selected ? 2.5 : 1;
      traceCircle(point, point === selected ? radius + 3 : radius);
      context.stroke();
    }
    const candidates = [...new Set([...highlighted, ...points])].filter((point) => this.isVisible(this.project(point)));
    this.drawLabels(context, candidates.slice(0, GeneMap.MAX_LABEL_ATTEMPT_COUNT), radius + 6);
  }

  /** Label each of `points` on its right or left, unless that would overlap an earlier label or leave the canvas. */
  drawLabels(context, points, offset) {
    const lineHeight = 13;
    // Where there are few points, labels also avoid the points.
    const obstacles = points.length < GeneMap.MAX_OBSTACLE_COUNT ? points.map((point) => this.project(point)) : [];
    const boxes = obstacles.map(([x, y]) => ({ left: x, y, width: 0, clearance: lineHeight / 2 }));
    Object.assign(context, { textBaseline: "middle", lineWidth: 3, lineJoin: "round", strokeStyle: "#fff", fillStyle: "#1b1f24" });
    for (const point of points) {
      context.font = `${point === this.selected ? "bold 13px" : "11px"} system-ui, sans-serif`;
      const width = context.measureText(point.label).width;
      const [x, y] = this.project(point);
      const isFree = (left) => left >= 0 && left + width <= this.size[0] && boxes.every(
        (box) => Math.abs(box.y - y) >= box.clearance || left > box.left + box.width + 4 || left + width + 4 < box.left,
      );
      const left = [x + offset, x - offset - width].find(isFree) ?? (point === this.selected ? x + offset : undefined);
      if (left === undefined) continue;
      context.strokeText(point.label, left, y);
      context.fillText(point.label, left, y);
      if (boxes.push({ left, y, width, clearance: lineHeight }) === obstacles.length + GeneMap.MAX_LABEL_COUNT) break;
    }
  }
}

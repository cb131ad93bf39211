//! An SVG scatter plot, in which each point has a badge with its row's number.

const WIDTH: f64 = 360.0;
const HEIGHT: f64 = 280.0;
// The edges of the plotting area.
const LEFT: f64 = 62.0;
const RIGHT: f64 = 344.0;
const TOP: f64 = 18.0;
const BOTTOM: f64 = 236.0;
const BADGE_RADIUS: f64 = 8.5;
/// `report.css` has the classes `c0` to `c8`.
const NUM_COLORS: usize = 9;

pub struct DataPoint {
    pub x: f64,
    pub y: f64,
    /// Counted from 1.
    pub number: usize,
    /// Already escaped for HTML.
    pub tooltip: String,
}

#[derive(Clone, Copy)]
struct Pixel {
    x: f64,
    y: f64,
}

pub fn color_index(number: usize) -> usize {
    (number - 1) % NUM_COLORS
}

/// An axis with ticks at round numbers that enclose the values.
struct PlotAxis {
    first_tick: f64,
    step: f64,
    num_steps: usize,
    start_pixel: f64,
    end_pixel: f64,
}

impl PlotAxis {
    fn new(values: impl Iterator<Item = f64>, start_pixel: f64, end_pixel: f64) -> Self {
        let mut min = f64::MAX;
        let mut max = f64::MIN;
        for value in values {
            min = min.min(value);
            max = max.max(value);
        }
        let min_step = ((max - min) / 4.0).max(max.abs() * 1e-3).max(1e-6);
        let power = 10f64.powf(min_step.log10().floor());
        let step = [power, 2.0 * power, 5.0 * power]
            .into_iter()
            .find(|&step| step >= min_step)
            .unwrap_or(10.0 * power);
        let first_tick = (min / step).floor() * step;
        let num_steps = (((max - first_tick) / step).ceil() as usize).clamp(1, 8);
        Self {
            first_tick,
            step,
            num_steps,
            start_pixel,
            end_pixel,
        }
    }

    fn to_pixel(&self, value: f64) -> f64 {
        let fraction = (value - self.first_tick) / (self.step * self.num_steps as f64);
        self.start_pixel + fraction * (self.end_pixel - self.start_pixel)
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        (0..=self.num_steps).map(|index| self.first_tick + index as f64 * self.step)
    }

    fn label(&self, tick: f64) -> String {
        let decimals = (-self.step.log10().floor()).max(0.0) as usize;
        if tick < 1e6 {
            format!("{tick:.decimals$}")
        } else {
            format!("{tick:.1e}")
        }
    }
}

/// Empty if there are no points.
pub fn scatter(points: &[DataPoint], x_title: &str, y_title: &str) -> String {
    if points.is_empty() {
        return String::new();
    }
    let x_axis = PlotAxis::new(points.iter().map(|point| point.x), LEFT, RIGHT);
    let y_axis = PlotAxis::new(points.iter().map(|point| point.y), BOTTOM, TOP);
    let label = format!("{y_title} against {x_title}");
    let mut svg =
        format!(r#"<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{label}">"#);
    svg += &grid(&x_axis, &y_axis);
    svg += &axis_titles(x_title, y_title);
    let mut badges = Vec::new();
    for point in points {
        let position = Pixel {
            x: x_axis.to_pixel(point.x),
            y: y_axis.to_pixel(point.y),
        };
        let badge = place_badge(position, &badges);
        badges.push(badge);
        svg += &marker(point, position, badge);
    }
    svg + "</svg>\n"
}

fn grid(x_axis: &PlotAxis, y_axis: &PlotAxis) -> String {
    let mut svg = String::new();
    for tick in x_axis.ticks() {
        let x = x_axis.to_pixel(tick);
        let y = BOTTOM + 17.0;
        let label = x_axis.label(tick);
        svg += &format!(r#"<path class="grid" d="M{x:.1} {TOP}V{BOTTOM}"/>"#);
        svg += &format!(r#"<text x="{x:.1}" y="{y}">{label}</text>"#);
    }
    for tick in y_axis.ticks() {
        let x = LEFT - 11.0;
        let y = y_axis.to_pixel(tick);
        let label = y_axis.label(tick);
        svg += &format!(r#"<path class="grid" d="M{LEFT} {y:.1}H{RIGHT}"/>"#);
        svg += &format!(r#"<text class="end" x="{x}" y="{y:.1}">{label}</text>"#);
    }
    svg
}

fn axis_titles(x_title: &str, y_title: &str) -> String {
    let center_x = (LEFT + RIGHT) / 2.0;
    let center_y = (TOP + BOTTOM) / 2.0;
    let baseline = HEIGHT - 9.0;
    let mut svg = format!(r#"<text x="{center_x}" y="{baseline}">{x_title}</text>"#);
    svg += &format!(r#"<text transform="translate(8 {center_y}) rotate(-90)">{y_title}</text>"#);
    svg
}

/// A dot, a numbered badge, and a line between them.
fn marker(point: &DataPoint, dot: Pixel, badge: Pixel) -> String {
    let color = color_index(point.number);
    let x1 = format!("{:.1}", dot.x);
    let y1 = format!("{:.1}", dot.y);
    let x2 = format!("{:.1}", badge.x);
    let y2 = format!("{:.1}", badge.y);
    [
        format!(r#"<g class="c{color}"><title>{}</title>"#, point.tooltip),
        format!(r#"<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"/>"#),
        format!(r#"<circle cx="{x1}" cy="{y1}" r="2"/>"#),
        format!(r#"<circle cx="{x2}" cy="{y2}" r="{BADGE_RADIUS}"/>"#),
        format!(r#"<text x="{x2}" y="{y2}">{}</text></g>"#, point.number),
    ]
    .concat()
}

/// The point itself or, if another badge is there, the nearest free position around it.
fn place_badge(point: Pixel, badges: &[Pixel]) -> Pixel {
    let is_free = |pixel: Pixel| {
        let distance = |badge: &Pixel| (badge.x - pixel.x).hypot(badge.y - pixel.y);
        badges
            .iter()
            .all(|badge| distance(badge) > 2.0 * BADGE_RADIUS)
    };
    if is_free(point) {
        return point;
    }
    for ring in 3..11 {
        for direction in 0..8 {
            let distance = f64::from(ring) * BADGE_RADIUS;
            let angle = f64::from(direction) * std::f64::consts::FRAC_PI_4;
            let x = point.x + distance * angle.cos();
            let y = point.y - distance * angle.sin();
            let is_inside = (LEFT..=RIGHT).contains(&x) && (TOP..=BOTTOM).contains(&y);
            if is_inside && is_free(Pixel { x, y }) {
                return Pixel { x, y };
            }
        }
    }
    point
}

//! A scatter plot in SVG, whose points carry their rows' numbers.

const SIZE: [f64; 2] = [360.0, 280.0];
/// Where each axis begins and ends on the page.
const SPANS: [[f64; 2]; 2] = [[62.0, 344.0], [236.0, 18.0]];
const RADIUS: f64 = 8.5;
const COLOURS: usize = 9;

pub struct Point {
    pub x: f64,
    pub y: f64,
    /// From 1.
    pub number: usize,
    /// Already escaped.
    pub title: String,
}

pub fn colour(number: usize) -> usize {
    (number - 1) % COLOURS
}

/// Round numbers that enclose the values.
struct Axis {
    first: f64,
    step: f64,
    steps: usize,
    span: [f64; 2],
}

impl Axis {
    fn new(values: impl Iterator<Item = f64>, span: [f64; 2]) -> Self {
        let (low, high) = values.fold((f64::MAX, f64::MIN), |(low, high), value| {
            (low.min(value), high.max(value))
        });
        let rough = ((high - low) / 4.0).max(high.abs() * 1e-3).max(1e-6);
        let power = 10f64.powf(rough.log10().floor());
        let step = [1.0, 2.0, 5.0]
            .map(|digit| digit * power)
            .into_iter()
            .find(|&step| step >= rough)
            .unwrap_or(10.0 * power);
        let first = (low / step).floor() * step;
        Self {
            first,
            step,
            steps: (((high - first) / step).ceil() as usize).clamp(1, 8),
            span,
        }
    }

    fn place(&self, value: f64) -> f64 {
        self.span[0]
            + (value - self.first) / (self.step * self.steps as f64) * (self.span[1] - self.span[0])
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let digits = (-self.step.log10().floor()).max(0.0) as usize;
        let label = move |value: f64| {
            if value < 1e6 {
                format!("{value:.digits$}")
            } else {
                format!("{value:.1e}")
            }
        };
        (0..=self.steps)
            .map(|at| self.first + at as f64 * self.step)
            .map(move |value| (self.place(value), label(value)))
    }
}

/// Empty without points.
pub fn scatter(points: &[Point], x_title: &str, y_title: &str) -> String {
    if points.is_empty() {
        return String::new();
    }
    let [width, height] = SIZE;
    let [[left, right], [bottom, top]] = SPANS;
    let across = Axis::new(points.iter().map(|point| point.x), SPANS[0]);
    let up = Axis::new(points.iter().map(|point| point.y), SPANS[1]);
    let mut svg = format!(
        r#"<svg viewBox="0 0 {width} {height}" role="img" aria-label="{y_title} against {x_title}">"#
    );
    for (x, label) in across.ticks() {
        svg += &format!(
            r#"<path class="grid" d="M{x:.1} {top}V{bottom}"/><text x="{x:.1}" y="{}">{label}</text>"#,
            bottom + 17.0
        );
    }
    for (y, label) in up.ticks() {
        svg += &format!(
            r#"<path class="grid" d="M{left} {y:.1}H{right}"/><text class="end" x="{}" y="{y:.1}">{label}</text>"#,
            left - 11.0
        );
    }
    svg += &format!(
        r#"<text x="{}" y="{}">{x_title}</text>"#,
        (left + right) / 2.0,
        height - 9.0
    );
    svg += &format!(
        r#"<text transform="translate(8 {}) rotate(-90)">{y_title}</text>"#,
        (top + bottom) / 2.0
    );
    let mut badges: Vec<[f64; 2]> = Vec::new();
    for Point {
        x,
        y,
        number,
        title,
    } in points
    {
        let x = across.place(*x);
        let y = up.place(*y);
        let [badge_x, badge_y] = free_place([x, y], &badges);
        badges.push([badge_x, badge_y]);
        svg += &format!(
            r#"<g class="c{}"><title>{title}</title><line x1="{x:.1}" y1="{y:.1}" x2="{badge_x:.1}" y2="{badge_y:.1}"/><circle cx="{x:.1}" cy="{y:.1}" r="2"/><circle cx="{badge_x:.1}" cy="{badge_y:.1}" r="{RADIUS}"/><text x="{badge_x:.1}" y="{badge_y:.1}">{number}</text></g>"#,
            colour(*number)
        );
    }
    svg + "</svg>\n"
}

/// The point itself or, where a badge is already there, the nearest free place around it. A line
/// then joins the two.
fn free_place([x, y]: [f64; 2], taken: &[[f64; 2]]) -> [f64; 2] {
    let [[left, right], [bottom, top]] = SPANS;
    let around = (0..64).map(|at| {
        let distance = f64::from(3 + at / 8) * RADIUS;
        let angle = f64::from(at) * std::f64::consts::FRAC_PI_4;
        [x + distance * angle.cos(), y - distance * angle.sin()]
    });
    let is_free = |[x, y]: &[f64; 2]| {
        taken
            .iter()
            .all(|other| (other[0] - x).hypot(other[1] - y) > 2.0 * RADIUS)
    };
    let inside = around.filter(|[x, y]| (left..=right).contains(x) && (top..=bottom).contains(y));
    [[x, y]]
        .into_iter()
        .chain(inside)
        .find(is_free)
        .unwrap_or([x, y])
}

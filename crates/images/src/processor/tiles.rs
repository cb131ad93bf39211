//! Idefics3's rule: square tiles in rows, and then the whole image as one more.

use checkpoint::Config;
use ops::Result;

use super::Layout;

const LONGEST: usize = 4096;
const FENCE: &str = "<fake_token_around_image>";

#[derive(Clone, Copy)]
pub struct Tiles {
    pub side: usize,
    /// What the image's longer side is first resized to.
    longest: usize,
    splits: bool,
}

impl Tiles {
    pub const KEYS: &[&str] = &["size", "max_image_size", "do_image_splitting"];
    pub const RESAMPLE: u32 = 1;
    pub const COLOURS: [[f64; 3]; 2] = [[0.5; 3]; 2];

    pub fn read(config: &Config, side: usize) -> Result<Self> {
        let edge = |key: &str, default| {
            config
                .section(key)?
                .map_or(Ok(default), |section| section.require("longest_edge"))
        };
        if edge("max_image_size", side)? != side {
            return Err(config.invalid(
                "max_image_size",
                &format!("{{\"longest_edge\": {side}}}, the size that the tower reads"),
            ));
        }
        Ok(Self {
            side,
            longest: edge("size", 4 * side)?,
            splits: config.or("do_image_splitting", true)?,
        })
    }

    pub fn layout(self, [width, height]: [usize; 2], placeholder: &str) -> Layout {
        // The shorter side for a new longer one, with the roundings of transformers.
        let follow =
            |[width, height]: [usize; 2], longer: usize, round: &dyn Fn(usize) -> usize| {
                let aspect = width as f64 / height as f64;
                match width >= height {
                    true => [longer, round((longer as f64 / aspect) as usize)],
                    false => [round((longer as f64 * aspect) as usize), longer],
                }
            };
        let mut size = follow([width, height], self.longest, &|side| {
            side.next_multiple_of(2).max(1)
        });
        if self.longest > LONGEST {
            size = follow(size, LONGEST, &|side| side.max(1));
        }
        let whole_tiles = |side: usize| side.max(1).next_multiple_of(self.side);
        let tiled = follow(size, whole_tiles(size[0].max(size[1])), &whole_tiles);
        let mut layout = Layout {
            text: String::new(),
            resizes: vec![size],
            cuts: Vec::new(),
        };
        if self.splits && tiled != [self.side; 2] {
            layout.resizes.push(tiled);
            for row in 0..tiled[1] / self.side {
                for column in 0..tiled[0] / self.side {
                    layout.text +=
                        &format!("{FENCE}<row_{}_col_{}>{placeholder}", row + 1, column + 1);
                    layout
                        .cuts
                        .push(([self.side; 2], Some([column * self.side, row * self.side])));
                }
                layout.text.push('\n');
            }
            layout.text.push('\n');
        }
        layout.text += &format!("{FENCE}<global-img>{placeholder}{FENCE}");
        layout.cuts.push(([self.side; 2], None));
        layout
    }
}

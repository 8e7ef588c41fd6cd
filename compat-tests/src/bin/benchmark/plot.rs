//! Draws each score as a pair of bars, on a scale of its own.

use crate::score::{Figure, Score};

const ROW_HEIGHT: usize = 34;
const BARS_FROM: f64 = 400.0;
const LONGEST_BAR: f64 = 280.0;

pub fn draw(scores: &[Score]) -> String {
    let height = scores.len() * ROW_HEIGHT + 10;
    let rows: String = scores.iter().enumerate().map(|(at, score)| row(at, score)).collect();
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 960 {height}' \
         font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{rows}</svg>\n"
    )
}

fn row(place: usize, score: &Score) -> String {
    let (top, longest) = (place * ROW_HEIGHT + 8, score.ferry.value.max(score.theirs.value));
    let bar = |top: usize, figure: Figure, name: &str, colour: &str| {
        let length = (figure.value / longest * LONGEST_BAR).max(1.0);
        format!(
            "<rect x='{BARS_FROM}' y='{top}' width='{length:.0}' height='12' fill='{colour}'/>\
             <text x='{:.0}' y='{}'>{figure}, {name}</text>",
            BARS_FROM + length + 6.0,
            top + 10
        )
    };
    let (ours, colour) = match score.is_met() {
        Some(false) => ("Ferry (target missed)", "#d55e00"),
        _ => ("Ferry", "#0072b2"),
    };
    format!(
        "<text x='{}' y='{}' text-anchor='end'>{}</text>{}{}\n",
        BARS_FROM - 8.0,
        top + 17,
        score.work.replace('`', ""),
        bar(top, score.ferry, ours, colour),
        bar(top + 13, score.theirs, score.peer, "#999"),
    )
}

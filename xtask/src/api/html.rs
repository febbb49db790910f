//! Just enough reading of HTML for the pages that rustdoc writes.

/// Each piece that lies between `open` and the next `close`.
pub fn between<'a>(html: &'a str, open: &'a str, close: &'a str) -> impl Iterator<Item = &'a str> {
    html.split(open).skip(1).filter_map(move |rest| Some(rest.split_once(close)?.0))
}

/// The text of some HTML, on one line.
pub fn text(html: &str) -> String {
    let html = html.replace("<div", " <div").replace("</div>", " ");
    // A long item's "Show 20 methods" is no part of it.
    let html = between(&html, "<summary", "</summary>")
        .fold(html.clone(), |html, button| html.replace(button, ">"));
    let bare: String =
        html.split('<').map(|run| run.split_once('>').map_or(run, |(_, text)| text)).collect();
    let entities =
        [("&lt;", "<"), ("&gt;", ">"), ("&quot;", "\""), ("&#39;", "'"), ("ⓘ", ""), ("&amp;", "&")];
    let plain = entities.iter().fold(bare, |text, (entity, plain)| text.replace(entity, plain));
    plain.split_whitespace().collect::<Vec<_>>().join(" ").replace("( ", "(").replace(", )", ")")
}

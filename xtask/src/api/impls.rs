//! Shortens a type's `impl` headers, with no loss of what a program could rely on.

/// Traits that share a line, after its label.
const GROUPS: [(&str, &[&str]); 2] = [
    ("auto", &["Send", "Sync", "Unpin", "UnwindSafe", "RefUnwindSafe"]),
    (
        "derives",
        &["Clone", "Copy", "Debug", "Default", "PartialEq", "Eq", "PartialOrd", "Ord", "Hash"],
    ),
];
/// Traits that stable Rust cannot name.
const UNSTABLE: [&str; 3] = ["Freeze", "StructuralPartialEq", "UnsafeUnpin"];

/// Gathers the usual traits among the `members` of the type `name`, and drops what says nothing.
pub fn shorten(name: &str, members: Vec<String>) -> Vec<String> {
    let mut groups = GROUPS.map(|(label, traits)| (label, traits, Vec::new()));
    let mut lines = Vec::new();
    for member in members {
        let Some((implemented, bounds)) = parse(name, &member) else {
            lines.push(member);
            continue;
        };
        let bare = implemented.trim_start_matches('!');
        match groups.iter_mut().find(|(_, traits, _)| traits.contains(&bare)) {
            Some((.., found)) if bounds.is_empty() => found.push(implemented.to_owned()),
            Some((.., found)) => found.push(format!("{implemented} ({bounds})")),
            None if UNSTABLE.contains(&bare) || (bare.is_empty() && bounds.is_empty()) => {}
            None => lines.push(member),
        }
    }
    for (label, _, mut found) in groups.into_iter().filter(|(.., found)| !found.is_empty()) {
        found.sort_unstable();
        lines.push(format!("{label}: {}", found.join(", ")));
    }
    lines
}

/// The trait, empty if there is none, and the bounds of an `impl` for every form of the type `name`.
fn parse<'a>(name: &str, header: &'a str) -> Option<(&'a str, String)> {
    let header = header.strip_prefix("impl")?;
    let (header, clause) = header.split_once(" where ").unwrap_or((header, ""));
    let mut depth = 0;
    let (generics, rest) = header.split_once(|character| {
        depth += i32::from(character == '<') - i32::from(character == '>');
        character == ' ' && depth == 0
    })?;
    let generics = generics.get(1..generics.len().saturating_sub(1)).unwrap_or_default();
    let (implemented, target) = rest.split_once(" for ").unwrap_or(("", rest));

    let parameters: Vec<_> = generics.split([',', ':', ' ']).collect();
    let mut words = target.split(['<', '>', ',', ' ']).filter(|word| !["", "'_"].contains(word));
    let is_general = words.next() == Some(name) && words.all(|word| parameters.contains(&word));
    let bounds = [if generics.contains(':') { generics } else { "" }, clause.trim_end_matches(',')];
    let bounds: Vec<_> = bounds.into_iter().filter(|bound| !bound.is_empty()).collect();
    is_general.then(|| (implemented, bounds.join(", ")))
}

#[test]
fn bounds_and_special_cases_are_kept() {
    let kept = [
        "impl<T: Copy> Mesh<T>",
        "impl Mesh<u8>",
        "impl Default for Mesh<u8>",
        "impl<T> Drop for Mesh<T>",
        "pub fn new() -> Self",
    ];
    let shortened = [
        "impl<T> Mesh<T>",
        "impl<T> StructuralPartialEq for Mesh<T>",
        "impl<T: Into<u8> + Clone> Clone for Mesh<T>",
        "impl<T> Debug for Mesh<T>",
        "impl<T> Send for Mesh<T> where T: Send,",
        "impl<T> !Sync for Mesh<T>",
    ];
    let lines = shorten("Mesh", kept.iter().chain(&shortened).map(|&line| line.into()).collect());
    let gathered = ["auto: !Sync, Send (T: Send)", "derives: Clone (T: Into<u8> + Clone), Debug"];
    assert_eq!(lines, [&kept[..], &gathered].concat());
}

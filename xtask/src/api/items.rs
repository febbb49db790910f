//! One line for each public item of a library, as the `public-api` crate words it.
//!
//! That crate leaves out some things that programs rely on, and they are added here. It also lists
//! some that no program can rely on, and they are dropped.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::{fs, iter};

use anyhow::Result;
use public_api::PublicApi;
use rustdoc_types::{
    Crate, GenericParamDefKind, Generics, Id, Item, ItemEnum, StructKind, Term, Type,
    WherePredicate,
};

use super::paths;

/// Traits that the compiler implements, and that stable Rust cannot name.
const UNSTABLE_TRAITS: [&str; 4] = ["Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"];

/// The lines of each of the `libraries`, which may use each other's types.
pub fn list(mut libraries: Vec<Crate>) -> Result<Vec<Vec<String>>> {
    paths::make_public(&mut libraries);
    libraries.into_iter().map(list_one).collect()
}

fn list_one(mut library: Crate) -> Result<Vec<String>> {
    library.index.values_mut().filter_map(generics).for_each(show_defaults);
    library.index.values_mut().for_each(hide_private_layout);
    let api = render(&library)?;
    let texts: HashMap<_, _> = api.items().map(|item| (item.id(), item.to_string())).collect();
    let parents: HashMap<_, _> =
        api.items().filter_map(|item| Some((item.id(), item.parent_id()?))).collect();
    let exports = paths::exports(&library);

    // Sorted by the type or trait that a line belongs to. The order of `public-api` depends on how
    // methods are spread over `impl` blocks.
    let mut lines = BTreeSet::new();
    for listed in api.items() {
        let item = &library.index[&listed.id()];
        let parent = listed.parent_id().map(|id| &library.index[&id]);
        if is_no_promise(item, parent) {
            continue;
        }
        let mut line = format!("{listed}{}", details(&library, item, parent).unwrap_or_default());
        // The bounds of an `impl` block decide who may call its methods.
        if let Some(Item { id, inner: ItemEnum::Impl(block), .. }) = parent
            && block.trait_.is_none()
            && !block.generics.params.is_empty()
        {
            line = format!("{} {{ {line} }}", texts[id]);
        }
        let mut ancestors = iter::successors(Some(item.id), |id| parents.get(id).copied());
        lines.insert((ancestors.find_map(|id| exports.get(&id)), line));
    }
    let mut seen = HashSet::new();
    Ok(lines.into_iter().map(|(_, line)| line).filter(|line| seen.insert(line.clone())).collect())
}

fn render(library: &Crate) -> Result<PublicApi> {
    // `public-api` reads only from a file.
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, serde_json::to_vec(library)?)?;
    Ok(public_api::Builder::from_rustdoc_json(file.path()).omit_blanket_impls(true).build()?)
}

fn generics(item: &mut Item) -> Option<&mut Generics> {
    match &mut item.inner {
        ItemEnum::Enum(inner) => Some(&mut inner.generics),
        ItemEnum::Struct(inner) => Some(&mut inner.generics),
        ItemEnum::Trait(inner) => Some(&mut inner.generics),
        ItemEnum::TypeAlias(inner) => Some(&mut inner.generics),
        ItemEnum::Union(inner) => Some(&mut inner.generics),
        _ => None,
    }
}

/// Restates `<E = Error>` as `<E> where E = Error`, because `public-api` prints no defaults.
///
/// The default of a `Result` alias is the error type of every function that returns it.
fn show_defaults(generics: &mut Generics) {
    for parameter in &generics.params {
        if let GenericParamDefKind::Type { default: Some(default), .. } = &parameter.kind {
            generics.where_predicates.push(WherePredicate::EqPredicate {
                lhs: Type::Generic(parameter.name.clone()),
                rhs: Term::Type(default.clone()),
            });
        }
    }
}

/// Describes a tuple struct with no public field like any other such struct, as users see it.
fn hide_private_layout(item: &mut Item) {
    if let ItemEnum::Struct(inner) = &mut item.inner
        && let StructKind::Tuple(fields) = &inner.kind
        && !fields.is_empty()
        && fields.iter().all(Option::is_none)
    {
        inner.kind = StructKind::Plain { fields: Vec::new(), has_stripped_fields: true };
    }
}

/// Whether the line for `item` could come or go without any program noticing.
fn is_no_promise(item: &Item, parent: Option<&Item>) -> bool {
    match (&item.inner, parent.map(|parent| &parent.inner)) {
        (ItemEnum::Impl(block), _) => block.trait_.as_ref().is_none_or(|implemented| {
            implemented.path.rsplit("::").next().is_some_and(|name| UNSTABLE_TRAITS.contains(&name))
        }),
        // The trait fixes these signatures, whichever of its methods a type overrides.
        (ItemEnum::Function(_), Some(ItemEnum::Impl(block))) => block.trait_.is_some(),
        _ => false,
    }
}

/// What programs rely on in `item` that `public-api` does not print, to go at the end of its line.
fn details(library: &Crate, item: &Item, parent: Option<&Item>) -> Option<String> {
    let is_in_trait = parent.is_some_and(|parent| matches!(parent.inner, ItemEnum::Trait(_)));
    let name = |id: &Id| library.index.get(id)?.name.as_deref();
    Some(match &item.inner {
        ItemEnum::Use(export) => format!(" = {}", library.paths.get(&export.id?)?.path.join("::")),
        ItemEnum::Function(method) if is_in_trait && method.has_body => {
            " { /* provided */ }".into()
        }
        ItemEnum::Trait(inner) if inner.is_dyn_compatible => " /* dyn compatible */".into(),
        ItemEnum::Struct(inner) => match inner.kind {
            StructKind::Plain { has_stripped_fields: true, .. } => {
                " { /* private fields */ }".into()
            }
            _ => return None,
        },
        // Casts and a derived `Ord` follow the order of the variants.
        ItemEnum::Enum(inner) => {
            let variants: Vec<_> = inner.variants.iter().filter_map(name).collect();
            format!(" {{ {} }}", variants.join(", "))
        }
        // Only literals and computed values: other source text may name private modules.
        ItemEnum::Constant { const_, .. } if const_.is_literal => format!(" = {}", const_.expr),
        ItemEnum::Constant { const_, .. } => format!(" = {}", const_.value.as_ref()?),
        ItemEnum::AssocConst { value: Some(value), .. } if value.starts_with(char::is_numeric) => {
            format!(" = {value}")
        }
        _ => return None,
    })
}

//! The derive macro that dist-mpi re-exports under its feature `derive`.

use proc_macro::TokenStream;
use quote::quote;
use syn::{Attribute, Data, DeriveInput, LitStr, Path, parse_macro_input, parse_quote};

/// Gives a struct the datatype of its fields, in the order in which they are declared.
///
/// A field's type must implement `Equivalence`, or be an array or a tuple of such types. Where the
/// library is not called `mpi`, say `#[mpi(crate = "its::path")]` on the struct.
#[proc_macro_derive(Equivalence, attributes(mpi))]
pub fn derive_equivalence(input: TokenStream) -> TokenStream {
    let DeriveInput { attrs, ident, mut generics, data, .. } = parse_macro_input!(input);
    let mpi = match library_path(&attrs) {
        Ok(path) => path,
        Err(error) => return error.into_compile_error().into(),
    };
    let Data::Struct(data) = data else {
        let reason = "only a struct can derive Equivalence";
        return syn::Error::new(ident.span(), reason).into_compile_error().into();
    };
    let (members, types) = (data.fields.members(), data.fields.iter().map(|field| &field.ty));
    let datatype = quote! {
        #mpi::internal::record::<Self>(&[
            #((::core::mem::offset_of!(Self, #members), <#types as #mpi::internal::Field>::datatype())),*
        ])
    };
    // A static in a generic function would be shared by all its instances.
    let (out, body) = if generics.params.is_empty() {
        let body = quote! {
            static DATATYPE: ::std::sync::OnceLock<#mpi::datatype::UserDatatype> =
                ::std::sync::OnceLock::new();
            DATATYPE.get_or_init(|| #datatype).as_ref()
        };
        (quote!(#mpi::datatype::DatatypeRef<'static>), body)
    } else {
        let bounds = &mut generics.make_where_clause().predicates;
        for field in data.fields.iter().map(|field| &field.ty) {
            bounds.push(parse_quote!(#field: #mpi::internal::Field));
        }
        (quote!(#mpi::datatype::UserDatatype), datatype)
    };
    let (parameters, arguments, bounds) = generics.split_for_impl();
    quote! {
        #[automatically_derived]
        unsafe impl #parameters #mpi::datatype::Equivalence for #ident #arguments #bounds {
            type Out = #out;

            fn equivalent_datatype() -> Self::Out {
                #body
            }
        }
    }
    .into()
}

fn library_path(attributes: &[Attribute]) -> syn::Result<Path> {
    let mut path = parse_quote!(::mpi);
    for attribute in attributes.iter().filter(|it| it.path().is_ident("mpi")) {
        attribute.parse_nested_meta(|setting| {
            if !setting.path.is_ident("crate") {
                return Err(setting.error(r#"the only setting is `crate = "its::path"`"#));
            }
            path = setting.value()?.parse::<LitStr>()?.parse()?;
            Ok(())
        })?;
    }
    Ok(path)
}

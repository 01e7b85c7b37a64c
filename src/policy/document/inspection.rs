//! A rule's `methods`, `paths` and `inject`, and the policy's `secrets`.

use http::{HeaderName, HeaderValue, Method};

use super::rule::Effect;
use super::{At, Document, is_profile_name, parsed};
use crate::policy::finding::Problem;
use crate::policy::inspection::{Form, Injection, Inspection, PathPattern, SecretSource};
use crate::policy::yaml::{Node, Value};

const PLACEHOLDER: &str = "{secret}";
/// These frame or route a message.
const RESERVED_HEADERS: [&str; 9] = [
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

impl Document {
    pub(super) fn inspection(
        &mut self,
        [methods, paths, inject]: [Option<&Node>; 3],
        effect: Effect,
    ) -> Result<Option<Box<Inspection>>, Problem> {
        for list in [methods, paths].into_iter().flatten() {
            if list.list()?.is_empty() {
                return Err(
                    list.problem("an empty list matches nothing: fill it, or remove the key")
                );
            }
        }
        let is_inspected = methods.or(paths).or(inject).is_some();
        let path = |text: &str| PathPattern::parse(text, effect == Effect::Deny);
        let mut methods =
            self.each(methods, |_, node| Ok(parsed(node, "a method", parse_method)?.value));
        let mut paths = self.each(paths, |_, node| Ok(parsed(node, "a path", path)?.value));
        methods.sort_by(|a, b| a.as_str().cmp(b.as_str()));
        paths.sort_by(|a, b| a.as_str().cmp(b.as_str()));
        let inject = inject.map(|node| self.injection(node)).transpose()?;
        Ok(is_inspected.then(|| Box::new(Inspection { methods, paths, inject })))
    }

    fn injection(&mut self, node: &Node) -> Result<Injection, Problem> {
        let [secret, header, value, basic] =
            self.fields(node, ["secret", "header", "value", "basic"])?;
        let name = secret.ok_or_else(|| node.problem("`inject` needs the name of a `secret`"))?;
        let header = match (header, basic) {
            (Some(header), _) => parsed(header, "a header's name", parse_header)?.value,
            (None, Some(_)) => http::header::AUTHORIZATION,
            (None, None) => {
                return Err(node.problem("`inject` needs a `header`, or `basic` with a user"));
            }
        };
        // No message quotes these, in case the secret itself was written there.
        let form = match (value, basic) {
            (Some(value), Some(_)) => {
                return Err(value.problem("`basic` makes the value: remove one of them"));
            }
            (None, Some(user)) => match user.text("a user's name")? {
                name if name.contains(':') => {
                    return Err(
                        user.problem("write the user's name alone: the secret is the password")
                    );
                }
                name => Form::Basic(name.into()),
            },
            (None, None) => Form::Between(String::new(), String::new()),
            (Some(value), None) => parse_value(value)?,
        };
        Ok(Injection {
            header,
            form,
            secret: secret_name(name)?.into(),
            source: None,
            position: name.position,
        })
    }

    pub(super) fn secret(
        &mut self,
        name: &Node,
        body: &Node,
    ) -> Result<(At<String>, SecretSource), Problem> {
        const FORM: &str = "write `{env: NAME}` or `{file: PATH}`, and never the secret itself";
        if !matches!(body.value, Value::Map(_)) {
            return Err(name.problem(FORM));
        }
        let source = match self.fields(body, ["file", "env"])? {
            [Some(path), None] => SecretSource::File(path.text("a path")?.into()),
            [None, Some(variable)] => match variable.text("a variable's name")? {
                text if is_variable_name(text) => SecretSource::Variable(text.into()),
                _ => return Err(variable.problem("write the variable's name alone, with no `$`")),
            },
            _ => return Err(name.problem(FORM)),
        };
        Ok((At { value: secret_name(name)?.into(), position: name.position }, source))
    }
}

fn parse_value(node: &Node) -> Result<Form, Problem> {
    let text = node.text("a value, in quotes")?;
    match text.split_once(PLACEHOLDER) {
        Some((before, after))
            if !after.contains(PLACEHOLDER) && HeaderValue::from_str(text).is_ok() =>
        {
            Ok(Form::Between(before.into(), after.into()))
        }
        _ => Err(node.problem("the value is one line that has `{secret}` in it once")),
    }
}

fn secret_name(node: &Node) -> Result<&str, Problem> {
    let name = Some(node.text("a secret's name")?).filter(|name| is_profile_name(name));
    name.ok_or_else(|| node.problem("a secret's name is 1 to 63 letters, digits, `-`, `_` or `.`"))
}

fn is_variable_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

pub fn parse_method(text: &str) -> Result<Method, String> {
    let is_word = text.bytes().all(|byte| byte.is_ascii_alphabetic() || b"-_".contains(&byte));
    let method = text.to_ascii_uppercase().parse().ok().filter(|_| is_word);
    method.ok_or("write one method, such as GET, or leave the key out for all".into())
}

fn parse_header(text: &str) -> Result<HeaderName, String> {
    match text.parse::<HeaderName>() {
        Ok(name)
            if RESERVED_HEADERS.contains(&name.as_str()) || name.as_str().starts_with("proxy-") =>
        {
            Err("this header belongs to the connection, and can carry no secret".into())
        }
        name => name.map_err(|_| "write the header's name alone".into()),
    }
}

//! Reads the keys that turn inspection on (a rule's `methods`, `paths` and `inject`).
//!
//! Errors about `value`, `basic` and secrets never quote the text, in case the secret itself was
//! written there.

use std::sync::Arc;

use http::{HeaderName, HeaderValue, Method};

use super::reader::{Reader, parse_scalar};
use super::secret::read_secret_name;
use crate::policy::finding::Problem;
use crate::policy::inspection::{Effect, Injection, Inspection, PathPattern, parse_method};
use crate::policy::placement::{HeaderTemplate, Placement};
use crate::policy::yaml::Node;
use crate::wire::sigv4::SigningScope;

const PLACEHOLDER: &str = "{secret}";
const COMMON_METHODS: [&str; 9] =
    ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE"];
/// These headers frame or route a message, so a secret cannot be injected into them.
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

const MAX_NAME_LEN: usize = 64;
/// These AWS services can answer a request with new credentials.
const CREDENTIAL_SERVICES: [&str; 3] = ["iam", "s3express", "sts"];

/// The values of a rule's inspection keys.
pub struct InspectionKeys<'n> {
    pub methods: Option<&'n Node>,
    pub paths: Option<&'n Node>,
    pub inject: Option<&'n Node>,
}

#[derive(Debug, thiserror::Error)]
enum HeaderError {
    #[error("this is not a valid header name: write only the name, such as Authorization")]
    Invalid,
    #[error("this header belongs to the connection and cannot carry a secret: use another header")]
    Reserved,
}

/// Returns `None` if the rule has none of the keys.
pub fn read_inspection(
    reader: &mut Reader,
    InspectionKeys { methods, paths, inject }: InspectionKeys<'_>,
    effect: Effect,
) -> Result<Option<Box<Inspection>>, Problem> {
    if methods.or(paths).or(inject).is_none() {
        return Ok(None);
    }
    for list in [methods, paths].into_iter().flatten() {
        if reader.items(list)?.is_empty() {
            return Err(list.problem(
                "an empty list would match no request: add an entry, or remove the key to match all",
            ));
        }
    }
    let mut methods = reader.list(methods, read_method);
    let mut paths = reader.list(paths, |reader, node| read_path(reader, node, effect));
    methods.sort_by(|a, b| a.as_str().cmp(b.as_str()));
    paths.sort_by(|a, b| a.as_str().cmp(b.as_str()));
    let inject = inject.map(|node| read_injection(reader, node).map(Arc::new)).transpose()?;
    Ok(Some(Box::new(Inspection { methods, paths, git: None, inject })))
}

/// Any word can be a method, so one that looks like a mistake gets only a warning.
fn read_method(reader: &mut Reader, node: &Node) -> Result<Method, Problem> {
    let method = parse_scalar(node, "a method", parse_method)?.value;
    let is_one_edit_away = |common: &&str| strsim::osa_distance(method.as_str(), common) == 1;
    let fix = match method.as_str() {
        // This is a method of Microsoft's IIS.
        "TRACK" => None,
        "ALL" | "ANY" => Some("to match every method, remove `methods`".into()),
        _ => COMMON_METHODS
            .into_iter()
            .find(is_one_edit_away)
            .map(|it| format!("did you mean `{it}`?")),
    };
    let warning =
        |fix| node.problem(format!("this matches only the unusual method `{method}`: {fix}"));
    reader.warnings.extend(fix.map(warning));
    Ok(method)
}

fn read_path(reader: &mut Reader, node: &Node, effect: Effect) -> Result<PathPattern, Problem> {
    let path = parse_scalar(node, "a path", |text| PathPattern::parse(text, effect))?.value;
    if path.as_str().contains(",/") && !path.as_str().contains('{') {
        reader.warnings.push(node.problem(
            "this is read as one path that contains a comma: to list several, write them as [/a, /b]",
        ));
    }
    Ok(path)
}

fn read_injection(reader: &mut Reader, node: &Node) -> Result<Injection, Problem> {
    let [secret, header, value, basic, query, sigv4] =
        reader.keys(node, ["secret", "header", "value", "basic", "query", "sigv4"])?;
    let secret =
        secret.ok_or_else(|| node.problem("`inject` has no `secret`: add `secret: NAME`"))?;
    let placement = match (header.or(value).or(basic), query, sigv4) {
        (_, None, None) => read_header(reader, node, [header, value, basic])?,
        (None, Some(query), None) => Placement::Query(read_parameter_name(query)?.into()),
        (None, None, Some(scope)) => Placement::SigV4(read_signing_scope(reader, scope)?),
        (_, _, Some(extra)) | (_, Some(extra), _) => {
            return Err(extra.problem(
                "`query` and `sigv4` take no other key but `secret`: remove the others. To send a \
                 second credential, add a second rule for the host",
            ));
        }
    };
    Ok(Injection {
        placement,
        secret: read_secret_name(secret)?.into(),
        source: None,
        position: secret.position,
    })
}

fn read_header(
    reader: &mut Reader,
    inject: &Node,
    [header, value, basic]: [Option<&Node>; 3],
) -> Result<Placement, Problem> {
    let name = match (header, basic) {
        (Some(header), _) => parse_scalar(header, "a header name", parse_header)?.value,
        (None, Some(_)) => http::header::AUTHORIZATION,
        (None, None) => {
            return Err(inject.problem(
                "`inject` does not say where the secret goes: add `header: NAME`, `basic: USER`, \
                 `query: NAME` or `sigv4: {service: NAME, region: NAME}`",
            ));
        }
    };
    let template = match (value, basic) {
        (Some(value), Some(_)) => {
            return Err(
                value.problem("`value` and `basic` both set the header's value: remove one")
            );
        }
        (Some(value), None) => read_value_template(reader, value)?,
        (None, Some(user)) => read_basic_user(user)?,
        (None, None) => HeaderTemplate::Wrapped(String::new(), String::new()),
    };
    Ok(Placement::Header(name, template))
}

fn read_parameter_name(node: &Node) -> Result<&str, Problem> {
    let name = node.text("a parameter name")?;
    if !is_name(name, b"-_.~$:[]") {
        return Err(node.problem(format!(
            "`query` must be only the parameter's name, such as api_key: write 1 to {MAX_NAME_LEN} \
             letters, digits or `-_.~$:[]`, with no `?`, `=` or percent-encoding"
        )));
    }
    Ok(name)
}

fn read_signing_scope(reader: &mut Reader, node: &Node) -> Result<SigningScope, Problem> {
    let [Some(service), Some(region)] = reader.keys(node, ["service", "region"])? else {
        return Err(node.problem(
            "`sigv4` needs a service and a region: write it as `{service: s3, region: us-east-1}`",
        ));
    };
    let read = |node: &Node, key: &str, example: &str| {
        let name = node.text(&format!("a {key}"))?;
        is_name(name, b"-_.").then(|| name.to_owned()).ok_or_else(|| {
            node.problem(format!(
                "`{key}` must be one name, such as {example}: write 1 to {MAX_NAME_LEN} letters, \
                 digits or `-_.`"
            ))
        })
    };
    let scope = SigningScope {
        service: read(service, "service", "s3")?,
        region: read(region, "region", "us-east-1")?,
    };
    for (node, name) in [(service, &scope.service), (region, &scope.region)] {
        if name.contains(|c: char| c.is_ascii_uppercase()) {
            reader.warnings.push(node.problem(format!(
                "a signature depends on the letter case of this name, and nearly all are in lower \
                 case: did you mean `{}`?",
                name.to_ascii_lowercase()
            )));
        }
    }
    if CREDENTIAL_SERVICES.contains(&scope.service.as_str()) {
        reader.warnings.push(service.problem(
            "this service can answer with new credentials, which the sandbox would read: remove \
             the rule, unless the key is not permitted to create any",
        ));
    }
    Ok(scope)
}

fn is_name(text: &str, punctuation: &[u8]) -> bool {
    (1..=MAX_NAME_LEN).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || punctuation.contains(&byte))
}

fn read_value_template(reader: &mut Reader, node: &Node) -> Result<HeaderTemplate, Problem> {
    let text = node.text("a header value in quotes")?;
    match text.split_once(PLACEHOLDER) {
        Some((before, after)) if !after.contains(PLACEHOLDER) && HeaderValue::from_str(text).is_ok() => {
            if before.ends_with('$') || (before.ends_with('{') && after.starts_with('}')) {
                reader.warnings.push(node.problem(
                    "only `{secret}` is replaced, so the `$` or the extra braces are sent with the \
                     secret: remove them",
                ));
            }
            Ok(HeaderTemplate::Wrapped(before.into(), after.into()))
        }
        _ => Err(node.problem(
            "`value` must be one line that contains `{secret}` exactly once, such as \"Bearer {secret}\"",
        )),
    }
}

fn read_basic_user(node: &Node) -> Result<HeaderTemplate, Problem> {
    let user = node.text("a user name")?;
    if user.contains(':') {
        return Err(node.problem(
            "`basic` cannot contain `:`: write only the user name, since the secret is the password",
        ));
    }
    Ok(HeaderTemplate::Basic(user.into()))
}

fn parse_header(text: &str) -> Result<HeaderName, HeaderError> {
    let name: HeaderName = text.parse().map_err(|_| HeaderError::Invalid)?;
    if RESERVED_HEADERS.contains(&name.as_str()) || name.as_str().starts_with("proxy-") {
        return Err(HeaderError::Reserved);
    }
    Ok(name)
}

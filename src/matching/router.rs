//! Finds the first route that matches, in time that follows the path and not the number of routes.
//!
//! The globs form a tree of segments, one for each host pattern. A path walks all the branches
//! that fit it at once, so nothing is ever tried twice.

use super::glob::{PathGlob, Segment, star_matches};
use super::host::{HostName, HostPattern, Hosts};
use rapidhash::RapidHashMap;
use smallvec::{SmallVec, smallvec};

/// What a route matches.
#[derive(Clone, Debug, Default)]
pub struct Rule {
    pub paths: Vec<PathGlob>,
    /// Empty is all. `GET` brings `HEAD` with it.
    pub methods: Vec<String>,
    pub hosts: Vec<HostPattern>,
    /// A media type that the request must ask for by name.
    pub accept: Option<String>,
}

impl Rule {
    pub fn lists_method(&self, method: &str) -> bool {
        self.methods.iter().any(|listed| listed.eq_ignore_ascii_case(method))
    }
}

type NodeId = u32;
type Active = SmallVec<[NodeId; 12]>;

#[derive(Debug, Default)]
struct Node {
    literal: RapidHashMap<Box<[u8]>, NodeId>,
    /// The patterns `*.md` and the like, by their ending.
    by_extension: RapidHashMap<Box<[u8]>, NodeId>,
    starred: Vec<(Box<[u8]>, NodeId)>,
    span: Option<NodeId>,
    is_span: bool,
    /// The routes whose glob ends here, in the file's order.
    routes: Vec<usize>,
}

#[derive(Debug)]
pub struct Router {
    rules: Vec<Rule>,
    /// The first is the root for routes that name no host.
    nodes: Vec<Node>,
    roots: Hosts<NodeId>,
}

fn extension(segment: &[u8]) -> Option<&[u8]> {
    segment.iter().rposition(|&byte| byte == b'.').map(|dot| &segment[dot..])
}

impl Router {
    pub fn new(rules: Vec<Rule>) -> Self {
        let mut router = Self { rules: Vec::new(), nodes: vec![Node::default()], roots: Hosts::default() };
        for (route, rule) in rules.iter().enumerate() {
            let roots = match &rule.hosts[..] {
                [] => vec![0],
                hosts => hosts.iter().map(|host| router.root(host)).collect(),
            };
            for segments in rule.paths.iter().flat_map(|glob| &glob.alternatives) {
                for &root in &roots {
                    let end = segments.iter().fold(root, |node, segment| router.child(node, segment));
                    router.nodes[end as usize].routes.push(route);
                }
            }
        }
        Self { rules, ..router }
    }

    pub fn rule(&self, route: usize) -> &Rule {
        &self.rules[route]
    }

    pub fn knows_hosts(&self) -> bool {
        !self.roots.is_empty()
    }

    /// The first route that matches these segments, among those for which `fits` holds.
    #[inline]
    pub fn find(
        &self,
        host: &HostName,
        segments: &mut dyn Iterator<Item = &[u8]>,
        fits: impl Fn(&Rule) -> bool,
    ) -> Option<usize> {
        let (mut active, mut next): (Active, Active) = (smallvec![], smallvec![]);
        let (mut active, mut next) = (&mut active, &mut next);
        self.enter(0, active);
        self.roots.covering(host).for_each(|&root| self.enter(root, active));
        for segment in segments {
            next.clear();
            for &id in active.iter() {
                let node = &self.nodes[id as usize];
                if node.is_span {
                    self.enter(id, next);
                }
                if let Some(&child) = node.literal.get(segment) {
                    self.enter(child, next);
                }
                if !node.by_extension.is_empty()
                    && let Some(&child) = extension(segment).and_then(|ending| node.by_extension.get(ending))
                {
                    self.enter(child, next);
                }
                for (_, child) in node.starred.iter().filter(|(pattern, _)| star_matches(pattern, segment)) {
                    self.enter(*child, next);
                }
            }
            std::mem::swap(&mut active, &mut next);
        }
        let first =
            |&id: &NodeId| self.nodes[id as usize].routes.iter().copied().find(|&route| fits(&self.rules[route]));
        active.iter().filter_map(first).min()
    }

    /// An earlier route that takes requests from `route`, if earlier routes take them all.
    pub fn shadow_of(&self, route: usize) -> Option<usize> {
        let own = &self.rules[route];
        let hosts: Vec<_> =
            own.hosts.iter().map(HostPattern::witness).chain(own.hosts.is_empty().then(HostName::default)).collect();
        let methods: Vec<_> =
            own.methods.iter().map(String::as_str).chain(own.methods.is_empty().then_some("")).collect();
        let mut shadow = None;
        for path in own.paths.iter().flat_map(PathGlob::witnesses) {
            for (host, method) in hosts.iter().flat_map(|host| methods.iter().map(move |method| (host, method))) {
                let fits = |rule: &Rule| {
                    (rule.methods.is_empty() || rule.lists_method(method))
                        && (rule.accept.is_none() || rule.accept == own.accept)
                };
                match self.find(host, &mut path.iter().map(Vec::as_slice), fits) {
                    Some(first) if first < route => shadow = shadow.or(Some(first)),
                    _ => return None,
                }
            }
        }
        shadow
    }

    #[inline]
    fn enter(&self, id: NodeId, active: &mut Active) {
        let mut next = Some(id);
        while let Some(id) = next.filter(|id| !active.contains(id)) {
            active.push(id);
            next = self.nodes[id as usize].span;
        }
    }

    fn root(&mut self, host: &HostPattern) -> NodeId {
        *self.roots.get_or_insert(host, || {
            self.nodes.push(Node::default());
            self.nodes.len() as NodeId - 1
        })
    }

    fn child(&mut self, parent: NodeId, segment: &Segment) -> NodeId {
        let fresh = self.nodes.len() as NodeId;
        let node = &mut self.nodes[parent as usize];
        let child = match segment {
            Segment::Literal(text) => *node.literal.entry(text.clone()).or_insert(fresh),
            Segment::Span => *node.span.get_or_insert(fresh),
            Segment::Starred(pattern) => match pattern.strip_prefix(b"*") {
                Some(ending) if !ending.contains(&b'*') && extension(ending) == Some(ending) => {
                    *node.by_extension.entry(ending.into()).or_insert(fresh)
                }
                _ => node.starred.iter().find(|(known, _)| known == pattern).map(|(_, child)| *child).unwrap_or_else(
                    || {
                        node.starred.push((pattern.clone(), fresh));
                        fresh
                    },
                ),
            },
        };
        if child == fresh {
            self.nodes.push(Node { is_span: *segment == Segment::Span, ..Node::default() });
        }
        child
    }
}

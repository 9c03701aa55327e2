//! Reads the fenced blocks of the manual, so that tests can do what it says.

/// One fenced block.
pub struct Block<'a> {
    /// The word after the opening fence, such as `yaml`.
    pub language: &'a str,
    /// What stands between the fences.
    pub content: &'a str,
    /// The text between the last block and this one.
    pub introduction: &'a str,
}

/// The blocks of a page, in order.
pub fn blocks(page: &str) -> Vec<Block<'_>> {
    let parts: Vec<_> = page.split("```").collect();
    let mut blocks = Vec::new();
    for pair in parts.chunks_exact(2) {
        let (language, content) = pair[1].split_once('\n').unwrap_or_default();
        blocks.push(Block {
            language,
            content,
            introduction: pair[0],
        });
    }
    blocks
}
